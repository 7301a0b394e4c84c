package heap

import (
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Block is a piece of memory that is in use. The zero Block is empty. It is two words, so that it
// travels in registers.
type Block struct {
	span  *ranges.Range
	cache *Cache // that allocated it
}

// Addr is where the block begins, or zero if it is empty.
func (b Block) Addr() uint64 {
	if b.span == nil {
		return 0
	}
	return b.span.Offset
}

// Inherited is the last owner's work on the memory. It lies on the allocating stream.
func (b Block) Inherited() fence.Fence {
	if b.cache == nil {
		return fence.Fence{}
	}
	return b.cache.fenceOf(b.span)
}

// Small reports whether the block lies in a slab.
func (b Block) Small() bool { return b.span.Nested }

// Line is the timeline of the stream that allocated the block, or nil.
func (b Block) Line() *fence.Timeline { return b.cache.line }

// Free takes back a block, for reuse after the given fences. It calls no driver.
func (h *Heap) Free(b Block, after fence.Set) {
	if b.span == nil {
		return
	}
	var stamp uint64
	for _, f := range after {
		if f.Passed() {
			continue
		}
		if f.Line != b.cache.line {
			h.FreeAfter(b, 0, after)
			return
		}
		stamp = f.Seq
	}
	h.FreeOnItsStream(b, stamp)
}

// FreeOnItsStream is Free after one fence, with the given number, on the block's own Line.
func (h *Heap) FreeOnItsStream(b Block, stamp uint64) {
	b.cache.taken.Add(-int64(b.span.Size))
	h.freeAt(b, stamp)
}

// FreeAfter is FreeOnItsStream once some other fences have passed.
func (h *Heap) FreeAfter(b Block, stamp uint64, others fence.Set) {
	b.cache.taken.Add(-int64(b.span.Size))
	h.limbo.add(b, fence.Fence{Line: b.cache.line, Seq: stamp}, others)
}

// freeAt takes back a block that only its allocator's stream uses, until stamp.
func (h *Heap) freeAt(b Block, stamp uint64) {
	if b.span.Nested {
		b.cache.freeInSlab(b.span, stamp)
		return
	}
	h.mu.Lock()
	b.cache.group.giveBack(b.span, classOf(b.span.Size), b.cache, stamp)
	h.mu.Unlock()
}

// Shrink cuts a block down to size. The rest is reused after the given fences.
func (h *Heap) Shrink(b Block, size uint64, after fence.Set) {
	mu, space := &h.mu, &h.space
	if b.span.Nested {
		mu, space = &b.cache.mu, &b.cache.space
	}
	mu.Lock()
	rest := space.Split(b.span, size)
	mu.Unlock()
	h.Free(Block{rest, b.cache}, after)
}

// TakeOver makes a block that has not been used yet c's own, where it lies. It cannot if the block lies in
// another cache's slab, or if another stream may still be using the memory.
func (c *Cache) TakeOver(b Block) (_ Block, ok bool) {
	if b.cache == c {
		return b, true
	}
	if b.span.Nested || !fence.NewRound().Passed(b.Inherited()) {
		return b, false
	}
	b.cache.taken.Add(-int64(b.span.Size))
	b.span.Stamp = 0
	return c.block(b.span), true
}
