package proof

import (
	"encoding/binary"
	"slices"
)

const wordBytes = 4

// A run is known contents: of the words from from up to to, word i is base + (i-from)*step.
type run struct {
	from, to   int
	base, step uint32
}

func (r run) words() int     { return r.to - r.from }
func (r run) bytes() int     { return r.words() * wordBytes }
func (r run) offset() uint64 { return uint64(r.from * wordBytes) }

// clip is the part of the run in a range. It may have no words, or fewer than none.
func (r run) clip(from, to int) run {
	from = max(from, r.from)
	return run{from, min(to, r.to), r.base + uint32(from-r.from)*r.step, r.step}
}

func (r run) encode(data []byte) {
	for word := r.base; len(data) > 0; word, data = word+r.step, data[wordBytes:] {
		binary.LittleEndian.PutUint32(data, word)
	}
}

// A mismatch is a wrong word, laid out as the kernel check reports it. The zero value is none.
type mismatch struct {
	addr          uint64
	wanted, found uint32
}

const reportBytes = 16

// compare checks the run against data, which was read at addr.
func (r run) compare(addr uint64, data []byte) mismatch {
	for i, wanted := 0, r.base; i < len(data); i, wanted = i+wordBytes, wanted+r.step {
		if found := binary.LittleEndian.Uint32(data[i:]); found != wanted {
			return mismatch{addr + uint64(i), wanted, found}
		}
	}
	return mismatch{}
}

// contents is the model of a block or buffer: disjoint runs, with undefined words between them.
// It is never changed in place.
type contents []run

// slice is the contents of a range, moved to begin at word at.
func (c contents) slice(from, to, at int) (part contents) {
	for _, r := range c {
		if r = r.clip(from, to); r.words() > 0 {
			r.from, r.to = r.from+at-from, r.to+at-from
			part = append(part, r)
		}
	}
	return part
}

// replace puts runs in the place of a range. It forgets the oldest, so that checks stay short.
func (c contents) replace(from, to int, runs ...run) contents {
	const mostRuns, end = 8, 1 << 40
	c = slices.Concat(c.slice(0, from, 0), c.slice(to, end, to), contents(runs).slice(from, to, from))
	return c[max(len(c)-mostRuns, 0):]
}

func (c contents) with(r run) contents { return c.replace(r.from, r.to, r) }
