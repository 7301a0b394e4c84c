package ranges

import (
	"fmt"
	"iter"
	"math/bits"
)

// MaxSize bounds every range.
const MaxSize = 1 << 46

const (
	columnBits = 5
	columns    = 1 << columnBits // bins per power of two
	rows       = 46 - 8 - columnBits + 2
	// probes is how many ranges Find tries in the request's own bin, where some are too small.
	// Programs repeat their sizes, so an exact fit is usually there.
	probes = 4
)

// Bins is a set of free ranges, indexed by size in two levels of bitmaps (TLSF).
// The zero Bins is empty.
type Bins struct {
	bytes uint64
	// recent is the size of the ranges whose stamps are above aged. None is above newest.
	recent, aged, newest uint64

	usedRows uint64
	usedBins [rows]uint32
	heads    [rows * columns]*Range
}

// binOf is the size as a small floating-point number, rounded down.
func binOf(size uint64) uint {
	units := size / Unit
	shift := uint(max(bits.Len64(units)-columnBits-1, 0))
	return shift*columns + uint(units>>shift)
}

// Bytes is the total size of the ranges.
func (b *Bins) Bytes() uint64 { return b.bytes }

// Recent returns the size of the ranges whose stamps are newer than any at the last Age, and a
// stamp that is no older than theirs.
func (b *Bins) Recent() (bytes, stamp uint64) { return b.recent, b.newest }

// Age makes Recent leave out every stamp so far.
func (b *Bins) Age() { b.recent, b.aged = 0, b.newest }

// Find returns a close fit for size and leaves it in place, or returns nil.
func (b *Bins) Find(size uint64) *Range {
	if size > b.bytes {
		return nil
	}
	bin := binOf(size)
	for r, n := b.heads[bin], 0; r != nil && n < probes; r, n = r.nextFree, n+1 {
		if r.Size >= size {
			return r
		}
	}
	return b.firstFrom(bin + 1)
}

// FindAligned is Find for size bytes at a multiple of align. It pads the request only if the close
// fit is misaligned, so that blocks of one alignment fill each other's holes exactly.
func (b *Bins) FindAligned(size, align uint64) *Range {
	r := b.Find(size)
	if r == nil || AlignUp(r.Offset, align)+size <= r.End() {
		return r
	}
	return b.Find(Padded(size, align))
}

// AtLeast yields every range of size or more, roughly smallest first. The loop's body may take
// the range that it is given, and must leave the others in b alone.
func (b *Bins) AtLeast(size uint64) iter.Seq[*Range] {
	return func(yield func(*Range) bool) {
		for r := b.firstFrom(binOf(size)); r != nil; {
			next := r.nextFree
			if next == nil {
				next = b.firstFrom(binOf(r.Size) + 1)
			}
			if r.Size >= size && !yield(r) {
				return
			}
			r = next
		}
	}
}

// All yields every range, as AtLeast does.
func (b *Bins) All() iter.Seq[*Range] { return b.AtLeast(0) }

func (b *Bins) firstFrom(bin uint) *Range {
	row := bin / columns
	if row >= rows {
		return nil
	}
	used := b.usedBins[row] >> (bin % columns) << (bin % columns)
	if used == 0 {
		above := b.usedRows >> (row + 1) << (row + 1)
		if above == 0 {
			return nil
		}
		row = uint(bits.TrailingZeros64(above))
		used = b.usedBins[row]
	}
	return b.heads[row*columns+uint(bits.TrailingZeros32(used))]
}

func (b *Bins) insert(r *Range) {
	bin := binOf(r.Size)
	head := b.heads[bin]
	r.bins, r.prevFree, r.nextFree = b, nil, head
	if head != nil {
		head.prevFree = r
	}
	b.heads[bin] = r
	b.usedBins[bin/columns] |= 1 << (bin % columns)
	b.usedRows |= 1 << (bin / columns)
	b.bytes += r.Size
	if r.Stamp > b.aged {
		b.recent += r.Size
		b.newest = max(b.newest, r.Stamp)
	}
}

func (b *Bins) remove(r *Range) {
	r.bins = nil
	b.bytes -= r.Size
	if r.Stamp > b.aged {
		b.recent -= r.Size
	}
	if r.nextFree != nil {
		r.nextFree.prevFree = r.prevFree
	}
	if r.prevFree != nil {
		r.prevFree.nextFree = r.nextFree
		return
	}
	bin := binOf(r.Size)
	if b.heads[bin] = r.nextFree; r.nextFree == nil {
		row := bin / columns
		if b.usedBins[row] &^= 1 << (bin % columns); b.usedBins[row] == 0 {
			b.usedRows &^= 1 << row
		}
	}
}

// Check reports a broken invariant.
func (b *Bins) Check() error {
	var bytes, recent uint64
	for r := range b.All() {
		if bytes += r.Size; r.Stamp > b.aged {
			recent += r.Size
		}
		switch {
		case r.bins != b, r.Size == 0, r.Size%Unit != 0, r.Offset%Unit != 0:
			return fmt.Errorf("free range %#x+%#x is malformed", r.Offset, r.Size)
		case r.prev != nil && (r.prev.next != r || r.prev.End() != r.Offset),
			r.next != nil && (r.next.prev != r || r.next.Offset != r.End()):
			return fmt.Errorf("free range %#x+%#x does not meet its neighbours", r.Offset, r.Size)
		case r.next != nil && r.next.bins == b:
			return fmt.Errorf("free range %#x+%#x is not coalesced", r.Offset, r.Size)
		}
	}
	if bytes != b.bytes || recent != b.recent {
		return fmt.Errorf("bins count %d bytes, %d of them recent, and hold %d and %d", b.bytes, b.recent, bytes, recent)
	}
	return nil
}
