package core

import "cmp"

// Range is a run of elements.
type Range struct {
	// Offset is the index of the first.
	Offset int
	// Count is how many there are.
	Count int
}

// Partitioned is a buffer that was allocated in parts.
type Partitioned Handle

var partitioneds = newDirectory[Partitioned, partitioned](partitionedKind)

type partitioned struct {
	owned
	allocation allocationRef
	parts      []Buffer
	whole      region // with no address
	covered    bool   // the parts leave no gap
}

// checkRanges reports whether the ranges cover all count elements.
func checkRanges(ranges []Range, count int) (covered bool, err error) {
	end, total := 0, 0
	for i, r := range ranges {
		if err := r.within(count); err != nil {
			return false, fail(ErrInvalidArgument, "range %d: %v", i, err)
		}
		if r.Offset < end {
			return false, fail(ErrInvalidArgument,
				"range %d begins at %d, before the end of the last, %d: ranges must be sorted and disjoint", i, r.Offset, end)
		}
		end, total = r.Offset+r.Count, total+r.Count
	}
	return total == count, nil
}

// within fails unless the range lies in a buffer of count elements.
func (r Range) within(count int) error {
	if r.Offset < 0 || r.Count < 0 || r.Offset > count || r.Count > count-r.Offset {
		return fail(ErrInvalidArgument, "%d elements from offset %d do not lie in a buffer of %d", r.Count, r.Offset, count)
	}
	return nil
}

// Partition splits the buffer into parts over sorted, disjoint ranges, which may be empty or
// leave gaps. Each part follows the buffer's earlier uses, is tracked apart from then on, and can
// be split again. The memory is freed after the last part. It fails under a live guard.
//
//gpupool:consumes b
//gpupool:out parts
func (b Buffer) Partition(ranges []Range, parts []Buffer) error {
	if len(parts) != len(ranges) {
		return fail(ErrInvalidArgument, "there are %d ranges and room for %d parts", len(ranges), len(parts))
	}
	drainDiscards()
	slot, a, err := b.lock()
	if err != nil {
		return err
	}
	defer a.unlock()
	whole := &slot.Value
	if whole.guarded() {
		return fail(ErrConflict, "%s has a live guard, so it cannot be partitioned", a.describe())
	}
	if _, err := checkRanges(ranges, whole.count); err != nil {
		return err
	}
	before := len(a.buffers)
	for i, r := range ranges {
		if parts[i], err = a.publish(extent{whole.offset + r.Offset, r.Count, whole.elementBytes}); err != nil {
			for len(a.buffers) > before {
				a.closeBuffer(a.buffers[len(a.buffers)-1])
			}
			clear(parts)
			return err
		}
		part := &a.buffers[len(a.buffers)-1].Value
		part.writes, part.reads = part.writes.Union(whole.writes), part.reads.Union(whole.reads)
	}
	a.closeBuffer(slot)
	return nil
}

// SharesAllocation reports whether two buffers are parts of one allocation.
func (b Buffer) SharesAllocation(other Buffer) (bool, error) {
	var refs [2]allocationRef
	for i, h := range [...]Buffer{b, other} {
		_, a, err := h.lock()
		if err != nil {
			return false, err
		}
		refs[i] = a.ref()
		a.mu.Unlock()
	}
	return refs[0] == refs[1], nil
}

// AllocPartitioned is [Pool.Alloc] and [Buffer.Partition] in one.
//
//gpupool:optional stream
//gpupool:parent p
func (p Pool) AllocPartitioned(count, elementBytes int, ranges []Range, stream Stream, options BufferOptions) (Partitioned, error) {
	_, sizeErr := byteSize(count, elementBytes)
	covered, rangeErr := checkRanges(ranges, count)
	owner, poolErr := pools.get(p)
	if err := cmp.Or(poolErr, sizeErr, rangeErr); err != nil {
		return 0, err
	}
	whole, ref, err := p.alloc(count, elementBytes, stream, options)
	if err != nil {
		return 0, err
	}
	state := &partitioned{
		owned: owned{owner}, allocation: ref, parts: make([]Buffer, len(ranges)),
		whole: region{count: count, elementBytes: elementBytes, memory: options.Memory}, covered: covered,
	}
	var h Partitioned
	if err = whole.Partition(ranges, state.parts); err == nil {
		h, err = partitioneds.put(state)
	}
	if err != nil {
		ref.close()
	}
	return h, err
}

// Close closes every part that is left, and the parts of those.
//
//gpupool:destructor
func (p Partitioned) Close() error {
	state, err := partitioneds.remove(p)
	if state != nil {
		state.allocation.close()
	}
	return err
}

// Count is the number of parts.
//
//gpupool:property
func (p Partitioned) Count() (int, error) {
	state, err := partitioneds.get(p)
	if err != nil {
		return 0, err
	}
	return len(state.parts), nil
}

// Part returns one of the parts.
//
//gpupool:borrowed
//gpupool:parent p
func (p Partitioned) Part(index int) (Buffer, error) {
	state, err := partitioneds.get(p)
	if err != nil {
		return 0, err
	}
	if index < 0 || index >= len(state.parts) {
		return 0, fail(ErrInvalidArgument, "there is no part %d among %d", index, len(state.parts))
	}
	return state.parts[index], nil
}

// Read is [Buffer.Read] of the whole, which the parts must cover.
//
//gpupool:parent p stream
func (p Partitioned) Read(stream Stream) (Guard, error) { return p.guard(stream.enter, intent{}) }

// Write is [Buffer.Write] of the whole, which the parts must cover.
//
//gpupool:parent p stream
func (p Partitioned) Write(stream Stream) (Guard, error) {
	return p.guard(stream.enter, intent{write: true})
}

// ReadBlocking is [Buffer.ReadBlocking] of the whole, which the parts must cover.
//
//gpupool:parent p
//gpupool:blocking
func (p Partitioned) ReadBlocking() (Guard, error) { return p.guard(p.enterHost, intent{}) }

// WriteBlocking is [Buffer.WriteBlocking] of the whole, which the parts must cover.
//
//gpupool:parent p
//gpupool:blocking
func (p Partitioned) WriteBlocking() (Guard, error) {
	return p.guard(p.enterHost, intent{write: true})
}

func (p Partitioned) enterHost() (*lane, error) {
	state, err := partitioneds.get(p)
	if err != nil {
		return nil, err
	}
	return state.pool.handle.enter()
}

func (p Partitioned) guard(enter func() (*lane, error), want intent) (Guard, error) {
	state, err := partitioneds.get(p)
	if err != nil {
		return 0, err
	}
	if !state.covered {
		return 0, fail(ErrInvalidArgument, "the parts leave gaps, so the whole cannot be guarded")
	}
	l, err := enter()
	if err != nil {
		return 0, err
	}
	g, err := l.begin()
	if err != nil {
		return 0, err
	}
	whole := state.whole
	for i := 0; i < len(state.parts) && err == nil; i++ {
		var found region
		found, err = g.claim(state.parts[i], want)
		whole.addr = cmp.Or(whole.addr, found.addr)
	}
	if err := g.awaitOrCancel(err); err != nil {
		return 0, err
	}
	return g.publish(whole), nil
}
