package proof

import (
	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

var poolOperations = []operation{
	{"trim", 1, (*workload).trim, true},
	{"change the limit", 1, (*workload).changeLimit, true},
}

func (w *workload) trim() {
	d := pick(w, w.devices)
	w.logf("    pool %#x", d.pool)
	w.ok(d.pool.Trim())
}

// randomLimit is about what a workload would like to have live, or less.
func (w *workload) randomLimit() int { return (12 + w.dice.IntN(40)) << 20 * w.scale }

func (w *workload) changeLimit() {
	d := pick(w, w.devices)
	info, err := d.pool.Info()
	if !w.ok(err) || info.Limit == 0 {
		return
	}
	limit := w.randomLimit()
	w.logf("    of pool %#x to %d", d.pool, limit)
	if w.ok(d.pool.SetLimit(limit), core.ErrOutOfMemory) {
		if stats, err := d.pool.Stats(); w.ok(err) && stats.ReservedBytes > limit {
			w.failf("%d bytes are reserved under a limit of %d", stats.ReservedBytes, limit)
		}
	}
}

// drain ends every item. Each call of end must take at least that item off the list.
func drain[T any](items *[]*T, end func(*T)) {
	for len(*items) > 0 {
		end((*items)[0])
	}
}

// endHolds ends all that keeps a closed pool from going.
func (w *workload) endHolds() {
	w.logf("end guards, transactions and graphs")
	if w.capture != nil {
		w.endCapture()
	}
	drain(&w.guards, w.release)
	drain(&w.transactions, w.endTransaction)
	drain(&w.graphs, w.endGraph)
}

// empty checks every buffer for the last time, and frees all that the workload has.
func (w *workload) empty() {
	w.endHolds()
	w.logf("free everything")
	drain(&w.buffers, func(b *buffer) {
		if g := w.guardOne(w.anyStream(), use{b, b.access == core.AccessWrite}); g != nil {
			w.release(g)
		}
		w.endBuffer(b)
	})
	drain(&w.blocks, w.endBlock)
	drain(&w.wholes, w.endWhole)
	drain(&w.scopes, w.endScope)
	drain(&w.arenas, w.endArena)
	for _, d := range w.devices {
		w.freeSpare(d)
	}
}

// checkEmpty checks that the pools have lost track of nothing.
func (w *workload) checkEmpty() {
	w.sim.Drain() // the graphs' destructors
	for _, d := range w.devices {
		if !w.ok(d.pool.Trim()) {
			continue
		}
		if stats, err := d.pool.Stats(); w.ok(err) && !w.injecting &&
			stats.LiveBytes+stats.ReservedBytes+stats.PinnedLiveBytes+stats.PinnedBytes != 0 {
			w.failf("an empty pool still holds memory after Trim: %+v", stats)
		}
	}
}

// closePools closes the pools under whatever is open, and then ends what outlives them.
func (w *workload) closePools() {
	if w.capture != nil {
		w.endCapture()
	}
	defer w.abandonHolds()
	streams := w.streams
	for _, s := range streams {
		s.closed = true
		s.holds++
	}
	w.streams = nil
	for _, d := range w.devices {
		w.logf("close pool %#x", d.pool)
		w.ok(d.pool.Close())
	}
	for _, s := range streams {
		w.letGo(s)
	}
	for _, g := range w.guards {
		w.work(g, g.stream)
	}
	w.endHolds()
}

// abandonHolds lets closed pools go after a failure, so that they do not disturb later workloads.
func (w *workload) abandonHolds() {
	for _, g := range w.guards {
		_ = g.handle.Release()
	}
	for _, t := range w.transactions {
		_ = t.handle.End()
	}
	for _, g := range w.graphs {
		_ = g.Destroy()
	}
}

// finish ends a simulated workload, tidily or not, and checks that nothing is left.
func (w *workload) finish() {
	if w.chance(2) {
		w.empty()
		w.checkEmpty()
	}
	w.closePools()
	w.awaitClosed()
	w.sim.Drain()
	w.verify()
	if left := w.sim.Live(); left != (sim.Resources{Devices: len(w.devices)}) {
		w.failf("after Close, the driver still has %+v", left)
	}
}

func (w *workload) awaitClosed() {
	var m *sim.Machine
	if w.sim != nil {
		m = w.sim.Machine
	}
	for _, d := range w.devices {
		if !d.awaitClosed(m) {
			w.verify()
			w.failf("pool %#x is closed, and never let go of its device", d.pool)
		}
	}
}

// awaitBackground lets the pool's goroutine finish with the last workload, or it could take this
// one's discards and work on them behind the model's back.
func (w *workload) awaitBackground() {
	s := w.anyStream()
	if s == nil {
		return
	}
	fence, err := s.handle.Fence()
	if !w.ok(err) {
		return
	}
	notices := make(chan error, 1)
	w.must(fence.Notify(func(err error) { notices <- err }))
	w.awaitNotice(notices)
	w.must(fence.Close())
}
