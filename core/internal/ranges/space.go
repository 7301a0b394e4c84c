// Package ranges hands out ranges of offsets. It never touches the memory that they stand for.
//
// A Space cuts and joins ranges; Bins index the free ones by size. Several Bins may share one
// Space, each holding free ranges of one kind, and only ranges of the same kind coalesce.
//
// Finding, carving and freeing take constant time. Nothing is rounded up beyond Unit. Find may
// overlook a range that is under 1/32 larger than the request, and overlooks no other.
//
// Nothing here is safe for concurrent use.
package ranges

// Unit divides every offset and size.
const Unit = 256

// Range is a run of offsets. It is free while it sits in some Bins, and taken otherwise.
type Range struct {
	Offset, Size uint64
	// Stamp is the owner's measure of recency, to be set only while the range is taken. Pieces keep
	// it, and a join keeps the greater.
	Stamp uint64
	// Nested says that the region is a range of another Space, and Parent which. Pieces keep both.
	Parent *Range
	Nested bool
	// Class is the owner's to use. Pieces keep it, and a join keeps the lower range's.
	Class uint8

	prev, next         *Range // by offset; nil at the edges of a region
	bins               *Bins
	prevFree, nextFree *Range
}

// End is the first offset past the range.
func (r *Range) End() uint64 { return r.Offset + r.Size }

// Prev is the neighbour below, or nil at the start of the region.
func (r *Range) Prev() *Range { return r.prev }

// Next is the neighbour above, or nil at the end of the region.
func (r *Range) Next() *Range { return r.next }

// Bins is where the range sits, or nil if it is taken.
func (r *Range) Bins() *Bins { return r.bins }

// Whole reports whether the range is all of its region.
func (r *Range) Whole() bool { return r.prev == nil && r.next == nil }

// AlignUp rounds n up to a multiple of align, a power of two.
func AlignUp(n, align uint64) uint64 { return (n + align - 1) &^ (align - 1) }

// AlignDown rounds n down to a multiple of align, a power of two.
func AlignDown(n, align uint64) uint64 { return n &^ (align - 1) }

// Space is any number of regions, each a row of adjacent ranges. The zero Space is empty.
type Space struct {
	spare  *Range
	spares int
	batch  int
}

// maxSpares bounds the records kept for reuse, so that a past peak does not hold host memory.
const maxSpares = 4096

// Add starts a region and returns it as one taken range.
func (s *Space) Add(offset, size uint64) *Range {
	if s.spare == nil {
		s.restock()
	}
	r := s.spare
	s.spare, r.next = r.next, nil
	s.spares--
	r.Offset, r.Size = offset, size
	return r
}

// restock makes records in growing batches, so that a Space soon has all that it will ever need.
func (s *Space) restock() {
	const firstBatch, maxBatch = 4, 512
	s.batch = min(max(2*s.batch, firstBatch), maxBatch)
	batch := make([]Range, s.batch)
	for i := range batch {
		s.recycle(&batch[i])
	}
}

// Drop forgets a range. Its region ends on either side of it.
func (s *Space) Drop(r *Range) {
	r.Take()
	if r.prev != nil {
		r.prev.next = nil
	}
	if r.next != nil {
		r.next.prev = nil
	}
	s.recycle(r)
}

// Alloc takes size bytes at a multiple of align from b, or returns nil.
func (s *Space) Alloc(b *Bins, size, align uint64) *Range {
	r := b.FindAligned(size, align)
	if r == nil {
		return nil
	}
	return s.Carve(r, AlignUp(r.Offset, align), size)
}

// Padded is the size of range that is sure to hold size bytes at a multiple of align.
func Padded(size, align uint64) uint64 { return size + align - Unit }

// Carve takes a part of the free range r. The rest stays free, in the same Bins.
func (s *Space) Carve(r *Range, offset, size uint64) *Range {
	b := r.bins
	b.remove(r)
	if offset > r.Offset {
		head := r
		r = s.Split(head, offset-head.Offset)
		b.insert(head)
	}
	if size < r.Size {
		b.insert(s.Split(r, size))
	}
	return r
}

// Split cuts a taken range down to size and returns the rest, also taken.
func (s *Space) Split(r *Range, size uint64) *Range {
	rest := s.Add(r.Offset+size, r.Size-size)
	rest.Stamp, rest.Nested, rest.Parent, rest.Class = r.Stamp, r.Nested, r.Parent, r.Class
	rest.prev, rest.next = r, r.next
	if r.next != nil {
		r.next.prev = rest
	}
	r.next, r.Size = rest, size
	return rest
}

// JoinNext grows a taken range over its neighbour above, taken or free.
func (s *Space) JoinNext(r *Range) {
	next := r.next
	next.Take()
	r.Size += next.Size
	r.Stamp = max(r.Stamp, next.Stamp)
	if r.next = next.next; r.next != nil {
		r.next.prev = r
	}
	s.recycle(next)
}

// Free puts a range in b, joined with the neighbours that are there, and returns the result.
func (s *Space) Free(b *Bins, r *Range) *Range {
	r.Take()
	if r.next != nil && r.next.bins == b {
		s.JoinNext(r)
	}
	if r.prev != nil && r.prev.bins == b {
		r = r.prev
		b.remove(r)
		s.JoinNext(r)
	}
	b.insert(r)
	return r
}

// Take removes the range from its Bins, if it is in any.
func (r *Range) Take() {
	if r.bins != nil {
		r.bins.remove(r)
	}
}

func (s *Space) recycle(r *Range) {
	if s.spares < maxSpares {
		r.Stamp, r.Nested, r.Parent, r.Class, r.prev, r.next = 0, false, nil, 0, nil, s.spare
		s.spare = r
		s.spares++
	}
}
