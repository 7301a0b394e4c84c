package proof

import (
	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var arenaOperations = []operation{
	{"open an arena", 2, (*workload).openArena, false},
	{"allocate in an arena", 8, (*workload).allocInArena, false},
	{"free by id", 3, (*workload).freeByID, false},
	{"defragment", 3, (*workload).defrag, false},
	{"resize", 3, (*workload).resize, false},
	{"close an arena", 1, (*workload).closeArena, false},
}

type arena struct {
	handle core.Arena
	device *device
	words  int
	pinned bool
	// used follows all work in the arena, unless that is vague.
	used  sim.Moment
	vague bool
}

func (w *workload) arenaSize() int {
	if w.chance(16) {
		return w.size()
	}
	return 1<<10 + w.upTo(128<<10*w.scale)
}

func (w *workload) openArena() {
	const mostArenas = 2
	if len(w.arenas) >= mostArenas {
		return
	}
	a, options := &arena{device: pick(w, w.devices), words: w.arenaSize(), pinned: w.chance(4)}, core.ArenaOptions{}
	if a.pinned {
		options.Memory = core.MemoryPinned
	}
	var err error
	a.handle, err = a.device.pool.Arena(a.words*wordBytes, options)
	if w.logf("    %#x: %d bytes, %+v", a.handle, a.words*wordBytes, options); w.allocatedOne(a.device, a.words*wordBytes, err) {
		w.arenas = append(w.arenas, a)
	}
}

func (w *workload) allocInArena() {
	a := pick(w, w.arenas)
	if a == nil || len(w.buffers) >= mostBuffers+8 {
		return
	}
	words, access := w.upTo(a.words/2+1)-1, core.AccessReadWrite
	if w.chance(2) {
		words = w.dice.IntN(a.words/4 + 1)
	}
	if w.chance(8) {
		access = pick(w, []core.Access{core.AccessRead, core.AccessWrite})
	}
	w.logf("    in %#x, access %d", a.handle, access)
	if handle, err := a.handle.Alloc(words, wordBytes, access); w.ok(err, core.ErrOutOfMemory) {
		from := &allocation{device: a.device, access: access, arena: a, placed: a.used, vague: a.vague}
		w.firstWrite(w.addBuffer(handle, memory{words: words, pinned: a.pinned}, from), nil)
	}
}

func (w *workload) freeByID() {
	b := pickIf(w, w.buffers, func(b *buffer) bool { return b.arena != nil && !b.captured })
	if b == nil {
		return
	}
	w.logf("    %v", b)
	info, err := b.handle.Info()
	w.must(err)
	if found, err := b.arena.handle.Get(info.ID); w.ok(err, core.ErrInvalidArgument) && found != b.handle {
		w.failf("id %d is of %v, and gave another buffer", info.ID, b)
	}
	w.must(b.arena.handle.Free(info.ID))
	w.forget(func(other *buffer) bool { return other.allocation == b.allocation })
}

func (w *workload) defrag() {
	w.rearrange(func(a *arena, s *stream) { w.ok(a.handle.Defrag(s.handle)) })
}

func (w *workload) resize() {
	w.rearrange(func(a *arena, s *stream) {
		words := pick(w, []int{w.arenaSize(), a.words * 3 / 4, a.words + a.words/4})
		if w.logf("    to %d bytes", words*wordBytes); w.ok(a.handle.Resize(words*wordBytes, s.handle), core.ErrOutOfMemory) {
			a.words = words
		}
	})
}

func (w *workload) rearrange(do func(*arena, *stream)) {
	a := pick(w, w.arenas)
	if a == nil {
		return
	}
	s := w.streamOf(a.device)
	if s == nil {
		return
	}
	w.logf("    %#x on %v", a.handle, s)
	do(a, s)
	a.used = a.used.Join(w.moment(s))
	for _, b := range w.buffers {
		if b.arena == a {
			b.placed = b.placed.Join(w.moment(s))
		}
	}
}

func (w *workload) closeArena() {
	if a := pick(w, w.arenas); a != nil {
		w.endArena(a)
	}
}

func (w *workload) endArena(a *arena) {
	w.logf("    close %#x", a.handle)
	remove(&w.arenas, a)
	end(w, a.handle, core.Arena.Close)
	w.forget(func(b *buffer) bool { return b.arena == a })
}
