package sim

import (
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
)

// work reads one range and writes another. Either may be empty.
type work struct {
	name     string
	dst, src span
	run      func(dst, src pieces)
}

func (d *Device) queue(s *stream, w work) error {
	m := d.m
	if s.context != d.context {
		return m.report(WrongContext, "%v is of another context", s)
	}
	if s.capturing != nil {
		if _, _, err := m.resolve(w); err != nil {
			return err
		}
		return s.capturing.add(w)
	}
	if err := m.prepare(s); err != nil {
		return err
	}
	return m.submit(s, w)
}

func (m *Machine) resolve(w work) (dst, src pieces, err error) {
	if dst, err = m.translate(w.dst); err != nil {
		return nil, nil, err
	}
	if src, err = m.translate(w.src); err != nil {
		return nil, nil, err
	}
	if dst.overlap(src) {
		return nil, nil, m.report(Overlap, "from %v to %v", w.src, w.dst)
	}
	return dst, src, nil
}

func (m *Machine) submit(s *stream, w work) error {
	dst, src, err := m.resolve(w)
	if err != nil {
		return err
	}
	m.push(s, operation{device: func() { w.run(dst, src) }})
	m.track(s, src, false, w.name)
	m.track(s, dst, true, w.name)
	return nil
}

// Copy implements driver.Work.
func (d *Device) Copy(dst, src, bytes uint64, handle driver.Stream) error {
	return d.onStream("Copy", handle, func(s *stream) error {
		return d.queue(s, work{"Copy", span{dst, bytes}, span{src, bytes}, func(dst, src pieces) {
			dst.store(src.load())
		}})
	})
}

// CopyFromHost implements driver.Work. It does not wait, since a caller cannot count on that.
func (d *Device) CopyFromHost(dst uint64, src []byte, handle driver.Stream) error {
	return d.onStream("CopyFromHost", handle, func(s *stream) error {
		if err := d.m.notCapturing(s); err != nil || len(src) == 0 {
			return err
		}
		staged := slices.Clone(src)
		return d.queue(s, work{name: "CopyFromHost", dst: span{dst, uint64(len(src))}, run: func(dst, _ pieces) {
			dst.store(staged)
		}})
	})
}

// CopyToHost implements driver.Work.
func (d *Device) CopyToHost(dst []byte, src uint64, handle driver.Stream) error {
	return d.onStream("CopyToHost", handle, func(s *stream) error {
		if err := d.m.notCapturing(s); err != nil || len(dst) == 0 {
			return err
		}
		err := d.queue(s, work{name: "CopyToHost", src: span{src, uint64(len(dst))}, run: func(_, src pieces) {
			copy(dst, src.load())
		}})
		if err != nil {
			return err
		}
		return d.m.await(s.context, s.now())
	})
}

// Fill implements driver.Work.
func (d *Device) Fill(dst uint64, pattern uint32, width, count uint64, handle driver.Stream) error {
	return d.onStream("Fill", handle, func(s *stream) error {
		var element []byte
		switch width {
		case 1:
			element = []byte{byte(pattern)}
		case 2:
			element = binary.NativeEndian.AppendUint16(nil, uint16(pattern))
		case 4:
			element = binary.NativeEndian.AppendUint32(nil, pattern)
		}
		overflow, bytes := bits.Mul64(width, count)
		if element == nil || dst%width != 0 || overflow != 0 {
			return d.m.report(BadArgument, "%d elements of %d bytes at %#x", count, width, dst)
		}
		return d.queue(s, work{name: "Fill", dst: span{dst, bytes}, run: func(dst, _ pieces) {
			for _, p := range dst {
				repeat(p.view(), element)
			}
		}})
	})
}

func repeat(dst, element []byte) {
	for filled := copy(dst, element); filled < len(dst); {
		filled += copy(dst[filled:], dst[:filled])
	}
}

// Enqueue implements driver.Work.
func (d *Device) Enqueue(handle driver.Stream, fn func()) error {
	m := d.m
	return d.onStream("Enqueue", handle, func(s *stream) error {
		if s.context != d.context {
			return m.report(WrongContext, "%v is of another context", s)
		}
		if err := m.notCapturing(s); err != nil {
			return err
		}
		if err := m.prepare(s); err != nil {
			return err
		}
		m.push(s, operation{after: s.now(), host: fn})
		return nil
	})
}
