package proof

import (
	"errors"
	"fmt"
	"slices"
)

// pin writes all of a new block from the host, which races with any work that is left on it.
func (p *program) pin() {
	const mostArrays = 4
	if len(p.pinned) >= mostArrays {
		return
	}
	sizes := []int{1, 700, 64<<10 + 1, 300 << 10, mebibyte}
	a, home := &array{bytes: sizes[p.dice.IntN(len(sizes))]}, p.gpus[0]
	if !p.ok(p.call(nil, func() (err error) {
		a.ptr, err = home.frameworks[0].AllocPinned(a.bytes)
		return err
	})) {
		return
	}
	p.made++
	a.value = p.made
	p.logf("pin %v", a)
	p.must(home.user.WriteNow(uint64(a.ptr), slices.Repeat([]byte{a.value}, a.bytes)))
	p.pinned = append(p.pinned, a)
}

func (p *program) anyPinned() *array { return choose(p, p.pinned, func(*array) bool { return true }) }

// readPinned reads before and after it tells of the use.
func (p *program) readPinned(q *queue, a *array) {
	p.logf("%v reads pinned %v", q, a)
	p.read(q, a)
	p.must(p.call(q, func() error {
		return p.gpus[0].frameworks[0].RecordUse(a.ptr, q.gpu.frameworks[0], uintptr(q.handle), q.lasting)
	}))
	p.read(q, a)
}

func (p *program) copyPinned() {
	if a := p.anyPinned(); a != nil {
		p.readPinned(choose(p, p.queues, p.eager), a)
	}
}

// capturePinned leaves the block to be dropped at any time, though the graph reads it at each replay.
func (p *program) capturePinned(c *recording) {
	if a := p.anyPinned(); a != nil {
		p.readPinned(c.queue, a)
	}
}

func (p *program) dropPinned() {
	a, f := p.anyPinned(), p.gpus[0].frameworks[0]
	if a == nil {
		return
	}
	p.logf("drop pinned %v", a)
	p.pinned = slices.DeleteFunc(p.pinned, func(other *array) bool { return other == a })
	free, events := f.FreeLater, p.machine.Calls("RecordContext")
	if p.chance(3) {
		free = f.Free
	}
	p.must(p.call(nil, func() error { return free(a.ptr) }))
	if p.machine.Calls("RecordContext") != events {
		p.must(errors.New("a free recorded a context-wide event"))
	}
}

// trimPinned requires that only a capture or a graph keep dropped blocks from the driver.
func (p *program) trimPinned() {
	for len(p.pinned) > 0 {
		p.dropPinned()
	}
	p.logf("trim pinned memory")
	home := p.gpus[0]
	if !p.ok(p.call(nil, home.frameworks[0].TrimPinned)) || p.flaky || p.capture != nil || p.announced > 0 || len(p.graphs) > 0 {
		return
	}
	stats, err := home.pool.Stats()
	if p.must(err); stats.PinnedBytes != 0 {
		p.must(fmt.Errorf("a trim left %d bytes pinned", stats.PinnedBytes))
	}
}
