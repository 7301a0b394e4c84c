package proof

import (
	"errors"
	"slices"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

var graphOperations = []operation{
	{"begin a capture", 2, (*workload).beginCapture, false},
	{"replay a graph", 5, (*workload).replay, false},
	{"destroy a graph", 1, (*workload).destroyGraph, false},
}

// captureMix takes turns with the usual operations, on other streams, while a capture is open.
var captureMix = mixOf([]operation{
	{"capture: use a block", 4, (*workload).captureBlock, true},
	{"capture: free an older block", 1, (*workload).captureFree, true},
	{"capture: allocate a buffer", 3, (*workload).captureAlloc, true},
	{"capture: guard a buffer", 6, (*workload).captureGuard, true},
	{"capture: fork", 1, (*workload).fork, true},
	{"capture: ask the impossible", 1, (*workload).captureMisuse, true},
	{"capture: end", 3, (*workload).endCapture, true},
})

type capture struct {
	*graph
	streams []*stream // the first began it
	// blocks are freed once it has ended, while the graph still uses them.
	blocks []*block
}

type graph struct {
	drivertest.Graph
	device *device
	// uses are the buffers to guard around a replay, and addrs where the graph has them.
	uses  []use
	addrs map[*buffer]uint64
	// effects are what a replay does to the model.
	effects []func()
}

func (w *workload) beginCapture() {
	const mostGraphs = 3
	s := w.anyStream()
	if s == nil || s.device.user == nil || s.raw == driver.Legacy || w.capture != nil || len(w.graphs) >= mostGraphs {
		return
	}
	w.captureOn(s)
}

func (w *workload) captureOn(s *stream) {
	w.must(s.device.user.BeginCapture(s.raw))
	w.capture = &capture{graph: &graph{device: s.device, addrs: map[*buffer]uint64{}}}
	w.enlist(s)
}

func (w *workload) enlist(s *stream) {
	w.logf("    %v captures", s)
	if raw, err := s.handle.Handle(); err != nil || driver.Stream(raw) != s.raw {
		w.failf("the handle of %v is %#x (%v)", s, raw, err)
	}
	s.capturing = true
	w.capture.streams = append(w.capture.streams, s)
	for _, g := range w.guards {
		g.vague = g.vague || g.stream == s
	}
	w.show(s)
}

// show names a stream to the pool, which has no other way to see a capture begin or end on one
// that is not lasting.
func (w *workload) show(s *stream) {
	for !s.lasting && !w.broken.Load() {
		if _, err := s.device.pool.AllocRaw(0, s.handle); w.ok(err) {
			return
		}
	}
}

func (w *workload) fork() {
	c := w.capture
	if s := w.streamOf(c.device); s != nil && s.raw != driver.Legacy && len(c.streams) < 3 {
		if w.chance(2) && !w.injecting {
			fence, err := c.streams[0].handle.Fence()
			w.must(errors.Join(err, s.handle.Wait(fence), fence.Close()))
		} else {
			w.own(func() error { return c.device.order(c.streams[0].raw, s.raw) })
		}
		if !w.broken.Load() {
			w.enlist(s)
		}
	}
}

func (w *workload) captureBlock() {
	s := pick(w, w.capture.streams)
	b := &block{memory: memory{words: w.size()}, device: s.device}
	var err error
	b.ptr, err = s.device.pool.AllocRaw(b.words*wordBytes, s.handle)
	if w.logf("    %v on %v", b, s); !w.allocated(s.device, err) {
		return
	}
	w.exercise(s, uint64(b.ptr), &b.memory, true)
	w.exercise(s, uint64(b.ptr), &b.memory, false)
	if w.chance(3) {
		w.capture.blocks = append(w.capture.blocks, b)
	} else {
		w.free(b, s)
	}
}

func (w *workload) captureFree() {
	s := pick(w, w.capture.streams)
	if b := pickIf(w, w.blocks, func(b *block) bool { return b.mayFree(s) }); b != nil {
		w.free(b, s)
	}
}

// captureAlloc makes a temporary of the graph, or a buffer that outlives the capture.
func (w *workload) captureAlloc() {
	c := w.capture
	b := w.allocOn(c.device, pick(w, c.streams))
	if b == nil {
		return
	}
	b.vague, b.captured = true, true
	// A replay also writes there whatever had the memory earlier in the capture.
	c.uses, c.effects = append(c.uses, use{b, true}), append(c.effects, func() { b.contents = nil })
	w.captureUse(use{b, true})
	w.captureUse(use{b, false})
	if w.chance(2) {
		w.endBuffer(b)
		c.disown(b)
	}
}

func (w *workload) captureGuard() {
	if b := pickIf(w, w.buffers, func(b *buffer) bool { return b.device == w.capture.device }); b != nil {
		w.captureUse(use{b, w.chance(2)})
	}
}

func (w *workload) captureUse(u use) {
	c := w.capture
	s := pick(w, c.streams)
	g := w.guardOne(s, u)
	if g == nil {
		return
	}
	u.captured = true
	c.uses, c.addrs[u.buffer] = append(c.uses, u), g.addrs[0]
	captured := memory{words: u.words, pinned: u.pinned}
	w.exercise(s, g.addrs[0], &captured, u.write)
	for _, r := range captured.contents {
		c.effects = append(c.effects, func() { u.contents = u.with(r) })
	}
	if !w.ok(g.handle.Release()) {
		w.serialize(s)
	}
	w.released(g, w.moment(s), true)
}

// serialize puts the rest of the capture after what a stream has been given.
func (w *workload) serialize(s *stream) {
	for _, other := range w.capture.streams {
		w.own(func() error { return s.device.order(s.raw, other.raw) })
	}
}

func (w *workload) captureMisuse() {
	s := pick(w, w.capture.streams)
	_, err := s.device.pool.Stage(s.handle, core.StageOptions{})
	w.refused(err, core.ErrCapture)
	w.refused(s.handle.Synchronize(), core.ErrCapture)
	w.refused(s.handle.Enqueue(func() {}), core.ErrCapture)
}

func (w *workload) endCapture() {
	c := w.capture
	first := c.streams[0]
	w.logf("    on %v", c.streams)
	for _, s := range c.streams[1:] {
		w.own(func() error { return c.device.order(s.raw, first.raw) })
	}
	var err error
	if c.Graph, err = c.device.user.EndCapture(first.raw); err == nil {
		w.graphs = append(w.graphs, c.graph)
	} else if !w.broken.Load() {
		w.verify()
		w.granted(err)
	}
	w.capture = nil
	for _, s := range c.streams {
		s.capturing = false
		w.show(s)
	}
	for _, u := range c.uses {
		u.captured = false
	}
	for _, b := range c.blocks {
		w.free(b, pick(w, []*stream{nil, w.streamOf(c.device)}))
	}
}

// disown leaves a closed buffer's memory to the graph alone.
func (g *graph) disown(b *buffer) {
	g.uses = slices.DeleteFunc(g.uses, func(u use) bool { return u.buffer == b })
}

func (w *workload) replay() {
	g := pickIf(w, w.graphs, func(g *graph) bool {
		return !slices.ContainsFunc(g.uses, func(u use) bool { return u.closed || u.captured })
	})
	if g == nil {
		return
	}
	s := w.streamOf(g.device)
	if s == nil {
		return
	}
	held := w.guardAll(s, g.uses)
	if held == nil {
		return
	}
	for i, u := range held.uses {
		if addr := g.addrs[u.buffer]; u.words > 0 && addr != 0 && addr != held.addrs[i] {
			w.failf("%v has moved from under a graph", u.buffer)
		}
	}
	if !w.granted(g.Launch(s.raw)) {
		w.release(held)
		return
	}
	for _, effect := range g.effects {
		effect()
	}
	// Later replays follow this one, and so all other work on a buffer that it had to itself.
	if u := pick(w, held.uses); u.write && w.chance(3) {
		w.releaseHere(held)
		w.endBuffer(u.buffer)
		g.disown(u.buffer)
	} else {
		w.release(held)
	}
}

func (w *workload) destroyGraph() {
	if g := pick(w, w.graphs); g != nil && w.capture == nil {
		w.endGraph(g)
	}
}

func (w *workload) endGraph(g *graph) {
	w.logf("    destroy the graph of %v", g.uses)
	remove(&w.graphs, g)
	w.must(g.Destroy())
	if w.sim != nil {
		w.sim.graphEnding = true
	}
}
