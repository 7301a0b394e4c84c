package core

import (
	"cmp"
	"errors"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

const maxAlign = 1 << 30

type rawBlock struct {
	heap.Block
	bytes uint64
	recordedUses
}

// recordedUses has the timelines that RecordUse has named for one block.
type recordedUses struct {
	users *[]*fence.Timeline // mostly nil
}

var (
	userLists  = sync.Pool{New: func() any { return new([]*fence.Timeline) }}
	blockLists = sync.Pool{New: func() any { return new([]rawBlock) }}
)

func (b *recordedUses) addUser(line *fence.Timeline) {
	if b.users == nil {
		b.users = userLists.Get().(*[]*fence.Timeline)
	}
	if slices.Contains(*b.users, line) {
		return
	}
	kept := (*b.users)[:0]
	for _, user := range *b.users {
		if user = user.Heir(); !user.Cover().Passed() && !slices.Contains(kept, user) {
			kept = append(kept, user)
		}
	}
	kept = append(kept, line)
	*b.users = kept
}

// coverUsers adds to after the work of the block's users but one, and forgets them.
func (b recordedUses) coverUsers(after fence.Set, except *fence.Timeline) fence.Set {
	if b.users == nil {
		return after
	}
	for _, user := range *b.users {
		if user != except {
			after = after.With(user.Cover())
		}
	}
	clear(*b.users)
	*b.users = (*b.users)[:0]
	userLists.Put(b.users)
	return after
}

// AllocRaw returns a block that the stream's later work may use, aligned to 256 bytes. With no
// stream, any work may use it. Zero bytes give the address zero.
//
// It blocks only when memory is short.
//
//gpupool:optional stream
func (p Pool) AllocRaw(bytes int, stream Stream) (Ptr, error) {
	if l := stream.glance(p); l != nil && bytes > 0 && bytes <= ranges.MaxSize && l.pool.gates[MemoryDevice].IsOpen() {
		if b, ok := l.cache.Reuse(ranges.AlignUp(uint64(bytes), ranges.Unit), ranges.Unit); ok {
			return l.handOut(b, uint64(bytes)), nil
		}
	}
	l, err := p.enterOn(stream)
	if err != nil {
		return 0, err
	}
	ptr, err := l.allocRaw(bytes, ranges.Unit)
	l.leave()
	return ptr, err
}

// AllocRawAligned is [Pool.AllocRaw] at a multiple of align, a power of two up to 1 GiB.
//
//gpupool:optional stream
func (p Pool) AllocRawAligned(bytes, align int, stream Stream) (Ptr, error) {
	checked, err := alignment(align, ranges.Unit, maxAlign)
	if err != nil {
		return 0, err
	}
	l, err := p.enterOn(stream)
	if err != nil {
		return 0, err
	}
	defer l.leave()
	return l.allocRaw(bytes, max(checked, ranges.Unit))
}

// AllocRawBatch is [Pool.AllocRaw] for each of sizes. It allocates all or none.
//
//gpupool:optional stream
//gpupool:out ptrs
func (p Pool) AllocRawBatch(sizes []int, stream Stream, ptrs []Ptr) error {
	if len(ptrs) != len(sizes) {
		return fail(ErrInvalidArgument, "there are %d sizes and room for %d addresses", len(sizes), len(ptrs))
	}
	l, err := p.enterOn(stream)
	if err != nil {
		return err
	}
	defer l.leave()
	if err := l.pool.refuseHopeless(sizes); err != nil {
		return err
	}
	for i, bytes := range sizes {
		if ptrs[i], err = l.allocRaw(bytes, ranges.Unit); err != nil {
			for _, ptr := range ptrs[:i] {
				if b, ok := l.pool.blocks.Take(l.number, uint64(ptr)); ok {
					l.freeRaw(b, b.Inherited())
				}
			}
			clear(ptrs)
			return err
		}
	}
	return nil
}

func (l *lane) allocRaw(size int, align uint64) (Ptr, error) {
	bytes, err := byteSize(size, 1)
	if bytes == 0 {
		return 0, err
	}
	b, err := l.allocDevice(bytes, align)
	if err != nil {
		return 0, err
	}
	return l.handOut(b, bytes), nil
}

func (l *lane) handOut(b heap.Block, bytes uint64) Ptr {
	addr := b.Addr()
	l.countAlloc(addr, bytes)
	l.pool.blocks.Put(l.number, addr, rawBlock{Block: b, bytes: bytes})
	return Ptr(addr)
}

func (l *lane) countAlloc(addr, bytes uint64) {
	l.pool.live.Add(&l.live, int64(bytes))
	l.recordAlloc(addr, bytes, "")
}

func (l *lane) countFree(b rawBlock) {
	l.pool.live.Sub(&l.live, int64(b.bytes))
	l.recordFree(b.Addr())
}

// FreeRaw frees a block after the work queued so far on the stream, and on those named to
// [Pool.RecordUse]. Work on the allocating stream is covered too if that stream is lasting; if it
// is not, order it first, as for cudaFreeAsync. The address zero is ignored.
//
// With no stream, the block is freed after all work in the context. That takes a context-wide
// event, which breaks a graph capture on a stream that the pool does not know.
//
// Only misuse leaves the block live. If the driver fails on the stream, the block is freed as with
// no stream, and the error is reported.
//
//gpupool:optional stream
func (p Pool) FreeRaw(ptr Ptr, stream Stream) error {
	if l := stream.glance(p); l != nil {
		if b, ok := l.pool.blocks.Take(l.number, uint64(ptr)); ok {
			l.freeRaw(b, l.line.Cover())
			return nil
		}
	}
	l, trouble := p.enterToFree(stream)
	if l == nil {
		return trouble
	}
	var err error
	if b, ok := l.pool.blocks.Take(l.number, uint64(ptr)); ok {
		var at fence.Fence
		at, err = l.position()
		l.freeRaw(b, at)
	} else if ptr != 0 {
		err = unknownBlock(ptr)
	}
	l.leave()
	return classifyRelease(cmp.Or(err, trouble))
}

// enterToFree is enterOn that gets past the driver's errors: with one of those it returns the
// streamless lane, whose position covers every stream. It returns no lane only for misuse.
func (p Pool) enterToFree(s Stream) (*lane, error) {
	l, err := p.enterOn(s)
	if err == nil || errors.Is(err, ErrInvalidHandle) || errors.Is(err, ErrInvalidArgument) {
		return l, err
	}
	state, closed := pools.get(p)
	if closed != nil || !state.streamless.hold() {
		return nil, pools.refuse(p)
	}
	if errors.Is(err, ErrCapture) { // an invalidated capture is no fault of the free
		err = nil
	}
	return state.streamless, err
}

// FreeRawBatch is [Pool.FreeRaw] for each of ptrs, under one fence. It frees all or none.
//
//gpupool:optional stream
func (p Pool) FreeRawBatch(ptrs []Ptr, stream Stream) error {
	l, trouble := p.enterToFree(stream)
	if l == nil {
		return trouble
	}
	defer l.leave()
	taken := blockLists.Get().(*[]rawBlock)
	defer func() {
		clear(*taken)
		*taken = (*taken)[:0]
		blockLists.Put(taken)
	}()
	for _, ptr := range ptrs {
		if b, ok := l.pool.blocks.Take(l.number, uint64(ptr)); ok {
			*taken = append(*taken, b)
		} else if ptr != 0 {
			for _, b := range *taken {
				l.pool.blocks.Put(l.number, b.Addr(), b)
			}
			return unknownBlock(ptr)
		}
	}
	at, err := l.position()
	for _, b := range *taken {
		l.freeRaw(b, at)
	}
	return classifyRelease(cmp.Or(err, trouble))
}

// position covers the work queued so far: on the lane's stream, or with none, in the context.
func (l *lane) position() (fence.Fence, error) {
	if l.line == nil {
		return l.pool.timelines.Context().Next(), nil
	}
	return l.line.Position()
}

func (l *lane) freeRaw(b rawBlock, at fence.Fence) {
	l.countFree(b)
	if b.users == nil && b.Line() == at.Line && at.Line != nil {
		l.pool.heap.FreeOnItsStream(b.Block, at.Seq)
	} else {
		l.freeShared(b, at)
	}
}

// freeShared frees a block that other streams than the lane's may have used.
func (l *lane) freeShared(b rawBlock, at fence.Fence) {
	var storage [8]fence.Fence
	after := fence.Set(storage[:0]).With(at).With(b.Inherited())
	if origin := b.Line(); origin != l.line {
		if origin != nil && origin.Coverable() {
			after = after.With(origin.Cover())
		}
		if l.outside != nil { // the stream may have used the block before the capture began
			after = after.With(l.outside.line.Cover())
		}
	}
	l.pool.heap.Free(b.Block, b.coverUsers(after, l.line))
}

// RecordUse notes that another stream uses a block. The block is then not reused before the work
// that this stream has queued when the block is freed. If the stream is not lasting, that takes a
// context-wide event, as in [Pool.FreeRaw].
func (p Pool) RecordUse(ptr Ptr, stream Stream) error {
	l, err := p.enterStream(stream)
	if err != nil {
		return err
	}
	defer l.leave()
	known := l.pool.blocks.Update(uint64(ptr), func(b *rawBlock) { b.addUser(l.line) })
	if !known && ptr != 0 {
		return unknownBlock(ptr)
	}
	return nil
}

func unknownBlock(ptr Ptr) error {
	return fail(ErrInvalidArgument, "%#x is not the start of a live block of this pool: was it freed already?", uint64(ptr))
}
