package core

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core/internal/fence"
)

// background runs jobs once their fences have passed. It polls, because the driver's own notices
// hold up a stream. Its goroutine exists only while there are jobs.
var background poller

type poller struct {
	quiet atomic.Bool
	// busy is shared by the goroutines that may be in the driver.
	busy sync.RWMutex

	mu      sync.Mutex
	added   []job
	running bool
}

type job struct {
	after fence.Set
	run   func(error) // must not wait
}

// Quiesce stops the pool's background thread and every further callback, for good, and ends
// recordings. It is for the end of the process, when the driver must no longer be called.
// The C library calls it itself.
func Quiesce() {
	background.busy.Lock()
	defer background.busy.Unlock()
	background.quiet.Store(true)
	fence.AwaitPursuers()
	endRecordings()
}

// after keeps the set.
func (p *poller) after(fences fence.Set, run func(error)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.added = append(p.added, job{fences, run})
	if !p.running {
		p.running = true
		go p.poll()
	}
}

// notify is after for a user's callback, which may take its time.
func (p *poller) notify(fences fence.Set, notice Notice) {
	p.after(fences, func(err error) { go notice(classify(err)) })
}

func (p *poller) poll() {
	var (
		jobs    []job
		backoff fence.Backoff
	)
	for !p.quiet.Load() {
		p.mu.Lock()
		if len(p.added) > 0 {
			backoff = fence.Backoff{}
		}
		jobs, p.added = append(jobs, p.added...), nil
		if p.running = len(jobs) > 0; !p.running {
			p.mu.Unlock()
			return
		}
		p.mu.Unlock()

		p.unlessQuiet(func() {
			round := fence.NewRound()
			jobs = slices.DeleteFunc(jobs, func(j job) bool { return j.try(round) })
		})
		time.Sleep(backoff.Next())
	}
}

// unlessQuiet lets a goroutine of the pool's own call the driver.
func (p *poller) unlessQuiet(do func()) {
	p.busy.RLock()
	defer p.busy.RUnlock()
	if !p.quiet.Load() {
		do()
	}
}

// try runs the job if its fences have passed, or never will, and reports whether it did.
func (j job) try(round fence.Round) bool {
	var err error
	if !round.AllPassed(j.after) {
		if err = j.after.Fault(); err == nil {
			j.after.Pursue()
			return false
		}
	}
	j.run(err)
	return true
}
