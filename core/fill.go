package core

import (
	"bytes"
	"cmp"
	"encoding/binary"
)

// Fill sets every element to pattern, in the stream's order. A shorter pattern is repeated, if it
// divides an element.
func (b Buffer) Fill(pattern []byte, stream Stream) error { return b.fill(pattern, stream, nil) }

// FillRange is [Buffer.Fill] of count elements from offset on.
func (b Buffer) FillRange(pattern []byte, stream Stream, offset, count int) error {
	return b.fill(pattern, stream, &Range{offset, count})
}

func (b Buffer) fill(pattern []byte, stream Stream, only *Range) error {
	g, err := stream.begin()
	if err != nil {
		return err
	}
	to, err := g.claim(b, intent{write: true, transfer: true})
	if err == nil && (len(pattern) == 0 || to.elementBytes%len(pattern) != 0) {
		err = fail(ErrInvalidArgument, "a pattern of %d bytes does not make up a %d-byte element", len(pattern), to.elementBytes)
	}
	if err == nil && only != nil {
		to, err = to.narrow(*only)
	}
	if err := g.awaitOrCancel(err); err != nil {
		return err
	}
	err = g.lane.fill(to.addr, uint64(to.bytes()), pattern)
	return cmp.Or(classify(err), g.release(exact|sameCall))
}

func (r region) narrow(only Range) (region, error) {
	err := only.within(r.count)
	r.addr, r.count = r.addr+uint64(only.Offset*r.elementBytes), only.Count
	return r, err
}

// fill uses no staging, so that it can be captured.
func (l *lane) fill(addr, size uint64, pattern []byte) error {
	if size == 0 {
		return nil
	}
	device := l.pool.device
	for _, width := range [...]uint64{1, 2, 4} {
		if uint64(len(pattern))%width == 0 && addr%width == 0 && bytes.Equal(pattern[width:], pattern[:uint64(len(pattern))-width]) {
			return device.Fill(addr, word(pattern[:width]), width, size/width, l.stream)
		}
	}
	// The driver repeats no more than four bytes: set one pattern, then double it.
	width := uint64(1)
	if len(pattern)%4 == 0 && addr%4 == 0 {
		width = 4
	}
	done := uint64(0)
	for ; done < uint64(len(pattern)); done += width {
		if err := device.Fill(addr+done, word(pattern[done:done+width]), width, 1, l.stream); err != nil {
			return err
		}
	}
	for ; done < size; done *= 2 {
		if err := device.Copy(addr+done, addr, min(done, size-done), l.stream); err != nil {
			return err
		}
	}
	return nil
}

// word reads up to four bytes as the device does.
func word(b []byte) uint32 {
	var padded [4]byte
	copy(padded[:], b)
	return binary.LittleEndian.Uint32(padded[:])
}

// CopyFrom copies a buffer of the same size into this one, in the stream's order. The two may be
// on different devices.
func (b Buffer) CopyFrom(source Buffer, stream Stream) error {
	return b.copyFrom(source, stream, nil, nil)
}

// CopyRange copies count elements from sourceOffset in source to offset in this buffer. The
// elements must be of one size, and the ranges must not overlap.
func (b Buffer) CopyRange(source Buffer, stream Stream, offset, sourceOffset, count int) error {
	return b.copyFrom(source, stream, &Range{offset, count}, &Range{sourceOffset, count})
}

func (b Buffer) copyFrom(source Buffer, stream Stream, onlyTo, onlyFrom *Range) error {
	g, err := stream.begin()
	if err != nil {
		return err
	}
	to, toErr := g.claim(b, intent{write: true, transfer: true})
	from, fromErr := g.claim(source, intent{transfer: true})
	if cmp.Or(toErr, fromErr) == nil && onlyTo != nil {
		to, toErr = to.narrow(*onlyTo)
		from, fromErr = from.narrow(*onlyFrom)
	}
	size := uint64(to.bytes())
	switch err = cmp.Or(toErr, fromErr); {
	case err != nil:
	case from.bytes() != to.bytes():
		err = fail(ErrInvalidArgument, "cannot copy %d bytes into %d", from.bytes(), to.bytes())
	case from.addr < to.addr+size && to.addr < from.addr+size:
		err = fail(ErrInvalidArgument, "the source and the destination overlap")
	}
	if err := g.awaitOrCancel(err); err != nil {
		return err
	}
	if size > 0 {
		err = g.lane.pool.device.Copy(to.addr, from.addr, size, g.lane.stream)
	}
	return cmp.Or(classify(err), g.release(exact|sameCall))
}
