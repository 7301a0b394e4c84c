package trace

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"

	"github.com/gpupool/gpupool/core"
)

// ErrCorrupt reports a block that did not keep what was written into it.
var ErrCorrupt = errors.New("a block's contents changed")

const (
	markBytes = 8
	// markSpacing is the smallest page of any driver, so a wrongly mapped page holds a mark.
	markSpacing = 2 << 20
	// Each mark is the next window onto this much noise: no two nearby ones are alike.
	noiseBytes = 1 << 20
	// batchMarks is how many marks a stream collects before the host waits to compare them.
	batchMarks = 4096
)

// marks describes the marks of one block.
type marks struct {
	ptr   core.Ptr
	bytes int
	line  int32       // of the allocation
	view  core.Buffer // the block as a buffer of bytes
	first int         // the serial number of its first mark
}

// mark is a few bytes of a block that hold a copy of some noise.
type mark struct {
	offset, bytes int
	noiseOffset   int
	line          int32
}

// all yields a mark at the block's start, on each page boundary within it, and at its end.
func (m *marks) all() iter.Seq[mark] {
	return func(yield func(mark) bool) {
		for offset, serial := 0, m.first; offset < m.bytes; serial++ {
			size := min(markBytes, m.bytes-offset)
			if !yield(mark{offset: offset, bytes: size, noiseOffset: serial % noiseBytes, line: m.line}) {
				return
			}
			nextPage := offset + markSpacing - int((m.ptr+core.Ptr(offset))%markSpacing)
			offset = max(offset+size, min(nextPage, m.bytes-markBytes))
		}
	}
}

// verifier copies marks into blocks and out again, in stream order. Its own memory is pinned, so
// it is no part of the pool's reserved bytes. Streams share only the noise, which they read: the
// verifier adds no order between them that could hide a missing wait.
type verifier struct {
	pool        core.Pool
	noise       []byte
	pinnedNoise core.Buffer
	batches     map[core.Stream]*batch
	written     int
	checked     int
}

// batch is the marks that one stream has copied out and the host has yet to compare.
type batch struct {
	found  core.Buffer
	wanted []mark
}

func newVerifier(pool core.Pool) (*verifier, error) {
	v := &verifier{pool: pool, noise: make([]byte, noiseBytes+markBytes), batches: map[core.Stream]*batch{}}
	_, _ = rand.NewChaCha8([32]byte{}).Read(v.noise) // never fails
	stream, err := pool.NewStream()
	if err != nil {
		return nil, err
	}
	if v.pinnedNoise, err = v.allocPinned(len(v.noise), stream); err == nil {
		err = v.pinnedNoise.Upload(v.noise, stream, 0)
	}
	return v, cmp.Or(err, stream.Synchronize(), stream.Close())
}

func (v *verifier) allocPinned(bytes int, stream core.Stream) (core.Buffer, error) {
	return v.pool.Alloc(bytes, 1, stream, core.BufferOptions{Memory: core.MemoryPinned, Label: "replay marks"})
}

// write queues the marking of a new block.
func (v *verifier) write(m *marks, stream core.Stream) (err error) {
	if m.view, err = v.pool.Wrap(m.ptr, m.bytes, 1, stream, core.BufferOptions{}, nil); err != nil {
		return err
	}
	m.first = v.written
	for mark := range m.all() {
		if err := m.view.CopyRange(v.pinnedNoise, stream, mark.offset, mark.noiseOffset, mark.bytes); err != nil {
			return err
		}
		v.written++
	}
	return nil
}

// collect queues the copying out of a block's marks. The block may be freed on that stream at once.
func (v *verifier) collect(m *marks, stream core.Stream) error {
	b := v.batches[stream]
	if b == nil {
		found, err := v.allocPinned(batchMarks*markBytes, stream)
		if err != nil {
			return err
		}
		b = &batch{found: found}
		v.batches[stream] = b
	}
	for mark := range m.all() {
		if len(b.wanted) == batchMarks {
			if err := v.compare(b); err != nil {
				return err
			}
		}
		if err := b.found.CopyRange(m.view, stream, len(b.wanted)*markBytes, mark.offset, mark.bytes); err != nil {
			return err
		}
		b.wanted = append(b.wanted, mark)
	}
	return nil
}

// compare waits for a batch, checks it and empties it.
func (v *verifier) compare(b *batch) error {
	found := make([]byte, len(b.wanted)*markBytes)
	if err := b.found.Download(found, 0); err != nil {
		return err
	}
	for i, mark := range b.wanted {
		got, want := found[i*markBytes:][:mark.bytes], v.noise[mark.noiseOffset:][:mark.bytes]
		if !bytes.Equal(got, want) {
			return fmt.Errorf("%w: the block allocated on line %d holds %x at offset %d, where %x was written",
				ErrCorrupt, mark.line, got, mark.offset, want)
		}
	}
	v.checked += len(b.wanted)
	b.wanted = b.wanted[:0]
	return nil
}

func (v *verifier) compareAll() error {
	for _, b := range v.batches {
		if err := v.compare(b); err != nil {
			return err
		}
	}
	return nil
}

func (v *verifier) close() (err error) {
	if v.pinnedNoise != 0 {
		err = v.pinnedNoise.Close()
	}
	for _, b := range v.batches {
		err = cmp.Or(err, b.found.Close())
	}
	return err
}
