package proof

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var blockOperations = []operation{
	{"allocate a block", 12, (*workload).allocBlock, false},
	{"allocate a batch", 2, (*workload).allocBatch, false},
	{"use a block", 4, (*workload).useBlock, false},
	{"hand a block over", 3, (*workload).handOver, false},
	{"share a block", 3, (*workload).shareBlock, false},
	{"free a block", 12, (*workload).freeBlock, false},
	{"free a batch", 2, (*workload).freeBatch, false},
	{"set a block aside", 1, (*workload).setAside, false},
}

const mostBlocks = 24

type block struct {
	memory
	device *device
	ptr    core.Ptr
	// origin allocated it, and owner is after all work on it but that of the readers.
	origin, owner *stream
	// readers were named to RecordUse. From then on nobody writes.
	readers []*stream
}

func (b *block) String() string { return fmt.Sprintf("%#x+%#x", uint64(b.ptr), b.words*wordBytes) }

func (w *workload) allocBlock() {
	s := w.anyStream()
	if s == nil || len(w.blocks) >= mostBlocks {
		return
	}
	named, words, align := s, w.size(), 256
	if w.chance(8) {
		named = nil
	}
	w.logf("    %d bytes for %v", words*wordBytes, named)
	defer w.limitAllocation(s)()
	var (
		ptr core.Ptr
		err error
	)
	if w.chance(8) {
		align <<= w.dice.IntN(13)
		ptr, err = s.device.pool.AllocRawAligned(words*wordBytes, align, named.orNone())
	} else {
		ptr, err = s.device.pool.AllocRaw(words*wordBytes, named.orNone())
	}
	if !w.allocatedOne(s.device, words*wordBytes+align, err) {
		return
	}
	if ptr == 0 || int(ptr)%align != 0 {
		w.failf("%#x is not aligned to %d", ptr, align)
	}
	w.addBlock(ptr, words, named, s)
}

func (w *workload) addBlock(ptr core.Ptr, words int, origin, owner *stream) {
	b := &block{memory: memory{words: words}, device: owner.device, ptr: ptr, origin: origin, owner: owner}
	w.logf("    %v on %v", b, owner)
	w.blocks = append(w.blocks, b)
	if !w.chance(8) {
		w.exercise(owner, uint64(ptr), &b.memory, true)
	}
}

func (w *workload) allocBatch() {
	s := w.anyStream()
	if s == nil || len(w.blocks) >= mostBlocks {
		return
	}
	sizes, ptrs := []int{w.size() * wordBytes, w.size() * wordBytes, w.size() * wordBytes}, make([]core.Ptr, 3)
	defer w.limitAllocation(s)()
	if w.allocated(s.device, s.device.pool.AllocRawBatch(sizes, s.handle, ptrs)) {
		for i, ptr := range ptrs {
			w.addBlock(ptr, sizes[i]/wordBytes, s, s)
		}
	}
}

func (w *workload) ownedBlock() *block {
	return pickIf(w, w.blocks, func(b *block) bool { return b.owner.usable() })
}

func (w *workload) useBlock() {
	b := w.ownedBlock()
	if b == nil {
		return
	}
	s := b.owner
	if reader := pick(w, b.readers); reader.usable() {
		s = reader
	}
	w.logf("    %v on %v", b, s)
	w.exercise(s, uint64(b.ptr), &b.memory, len(b.readers) == 0)
}

func (w *workload) handOver() {
	if b := w.ownedBlock(); b != nil {
		w.logf("    %v", b)
		if s := w.streamOf(b.device); w.order(b.owner, s) {
			b.owner = s
			w.exercise(s, uint64(b.ptr), &b.memory, len(b.readers) == 0)
		}
	}
}

func (w *workload) shareBlock() {
	if b := w.ownedBlock(); b != nil {
		w.logf("    %v", b)
		if s := w.streamOf(b.device); w.order(b.owner, s) && w.ok(b.device.pool.RecordUse(b.ptr, s.handle)) {
			b.readers = append(b.readers, s)
			w.exercise(s, uint64(b.ptr), &b.memory, false)
		}
	}
}

// mayFree says whether a free on the stream, or with none, covers the owner's work.
func (b *block) mayFree(s *stream) bool {
	return s == nil || s.device == b.device && (s == b.owner || b.owner == b.origin && b.origin.lasting)
}

func (w *workload) freeBlock() {
	if b := pickIf(w, w.blocks, func(*block) bool { return true }); b != nil {
		w.endBlock(b)
	}
}

func (w *workload) endBlock(b *block) {
	s := b.owner
	if !s.usable() || w.chance(4) {
		s = w.streamOf(b.device)
	}
	if !b.mayFree(s) || w.chance(10) {
		s = nil
	}
	if b.owner.usable() && w.chance(2) {
		w.exercise(b.owner, uint64(b.ptr), &b.memory, false)
	}
	defer w.limitWaits(s, sim.Moment{})()
	w.free(b, s)
}

func (w *workload) free(b *block, s *stream) {
	w.logf("    free %v on %v", b, s)
	remove(&w.blocks, b)
	// Even a free that fails takes the block back.
	if !w.ok(b.device.pool.FreeRaw(b.ptr, s.orNone())) || w.chance(16) {
		w.isFreed(b.device.pool.FreeRaw(b.ptr, 0))
	}
}

// isFreed judges a second free.
func (w *workload) isFreed(err error) {
	if !errors.Is(err, core.ErrInvalidArgument) {
		w.failf("a second free was not refused: %v", err)
	}
}

func (w *workload) freeBatch() {
	s := w.anyStream()
	if s == nil {
		return
	}
	var ptrs []core.Ptr
	w.blocks = slices.DeleteFunc(w.blocks, func(b *block) bool {
		chosen := b.mayFree(s) && w.chance(2)
		if chosen {
			w.logf("    free %v on %v", b, s)
			ptrs = append(ptrs, b.ptr)
		}
		return chosen
	})
	if len(ptrs) > 0 && !w.ok(s.device.pool.FreeRawBatch(ptrs, s.handle)) {
		w.isFreed(s.device.pool.FreeRawBatch(ptrs, 0))
	}
}

// setAside leaves a block for the pressure handler.
func (w *workload) setAside() {
	if b := pickIf(w, w.blocks, func(b *block) bool { return b.device.spare == 0 }); b != nil {
		w.logf("    %v", b)
		remove(&w.blocks, b)
		b.device.spare = b.ptr
	}
}

func (w *workload) freeSpare(d *device) {
	if d.spare != 0 {
		w.logf("    free the spare %#x", d.spare)
		w.ok(d.pool.FreeRaw(d.spare, 0))
		d.spare = 0
	}
}
