package fence

import (
	"cmp"
	"errors"
	"slices"
	"sort"

	"github.com/gpupool/gpupool/core/driver"
)

// A mark is an event that stands for every fence up to seq.
type mark struct {
	event driver.Event
	seq   uint64
	users int // the queue, and each host wait
}

// marks holds a timeline's events. Its lock guards them.
type marks struct {
	queue   []*mark // recorded and not known to have passed, oldest first
	spare   []*mark
	pollAt  int // the queue's length at which to look for events to reuse
	waiters int
	reaped  bool // the registry has forgotten the timeline
}

const (
	// minPollAt is how many records share the cost of one query.
	minPollAt = 32
	maxSpare  = 8 * minPollAt
	// gracePolls covers the microseconds that an event takes to pass on an idle stream. They are
	// cheaper than the page that would be mapped for want of its memory.
	gracePolls = 24
)

// record queues a mark for seq, whose event the given call records.
func (t *Timeline) record(seq uint64, call func(driver.Event) error) error {
	if len(t.marks.queue) >= max(t.marks.pollAt, minPollAt) && t.capture == 0 {
		t.advance()
		t.marks.pollAt = 2 * len(t.marks.queue)
	}
	m, err := t.newMark()
	if err != nil {
		return err
	}
	m.seq, m.users = seq, 1
	if err := call(m.event); err != nil {
		t.release(m)
		return err
	}
	t.marks.queue = append(t.marks.queue, m)
	return nil
}

func (t *Timeline) newMark() (*mark, error) {
	if last := len(t.marks.spare) - 1; last >= 0 {
		m := t.marks.spare[last]
		t.marks.spare = t.marks.spare[:last]
		return m, nil
	}
	event, err := t.registry.device.CreateEvent()
	if err != nil {
		return nil, err
	}
	if t.marks.reaped {
		t.marks.reaped = false
		t.registry.readmit(t)
	}
	return &mark{event: event}, nil
}

func (t *Timeline) release(m *mark) {
	if m.users--; m.users > 0 {
		return
	}
	if len(t.marks.spare) < maxSpare || t.registry.device.DestroyEvent(m.event) != nil {
		t.marks.spare = append(t.marks.spare, m)
	}
}

// markFor returns the earliest mark that covers seq, recording one if need be. It returns nil
// if seq has passed, or with an error.
func (t *Timeline) markFor(seq uint64) (*mark, error) {
	if t.registry.closed.Load() {
		t.End() // Close did not find it, as it had been reaped
	}
	if seq <= t.passed.Load() {
		return nil, nil
	}
	if i := t.indexOf(seq); i < len(t.marks.queue) {
		return t.marks.queue[i], nil
	}
	call := t.registry.recordContext
	switch {
	case t.capture != 0:
		return nil, ErrHeldByGraph
	case t.lasting.Load():
		call = t.recordUnattended
	case !t.registry.contextEvents:
		return nil, ErrOnlyWait
	}
	if err := t.record(t.issued.Add(1), call); err != nil {
		return nil, err
	}
	return t.marks.queue[len(t.marks.queue)-1], nil
}

func (t *Timeline) indexOf(seq uint64) int {
	i, _ := slices.BinarySearchFunc(t.marks.queue, seq, func(m *mark, seq uint64) int {
		return cmp.Compare(m.seq, seq)
	})
	return i
}

// pass notes that everything up to seq has passed.
func (t *Timeline) pass(seq uint64) {
	if seq <= t.passed.Load() {
		return
	}
	t.passed.Store(seq)
	done := t.indexOf(seq + 1)
	for _, m := range t.marks.queue[:done] {
		t.release(m)
	}
	t.marks.queue = slices.Delete(t.marks.queue, 0, done)
}

// advance finds out how far the stream has come. Mostly that is all the way, or nowhere.
func (t *Timeline) advance() {
	queue := t.marks.queue
	pending := func(i int) bool {
		passed, err := t.registry.device.Passed(queue[i].event)
		t.registry.overlook(err)
		return !passed || err != nil
	}
	done := len(queue)
	if done > 0 && pending(done-1) {
		if done == 1 || pending(0) {
			return
		}
		done = 1 + sort.Search(done-2, func(i int) bool { return pending(i + 1) })
	}
	if done > 0 {
		t.pass(queue[done-1].seq)
	}
}

func (t *Timeline) catchUp(round Round, seq uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.round == round {
		return
	}
	t.round = round
	t.advance()
	idle := len(t.marks.queue) == 0
	_, err := t.markFor(seq)
	t.registry.overlook(err)
	for i := 0; idle && i < gracePolls && len(t.marks.queue) > 0; i++ {
		t.advance()
	}
}

func (t *Timeline) poll(seq uint64) (bool, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	m, err := t.markFor(seq)
	if m == nil {
		return err == nil, err
	}
	passed, err := t.registry.device.Passed(m.event)
	if !passed || err != nil {
		return false, err
	}
	t.pass(m.seq)
	return true, nil
}

func (t *Timeline) wait(seq uint64) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	m, err := t.markFor(seq)
	if errors.Is(err, ErrOnlyWait) {
		t.mu.Unlock()
		defer t.mu.Lock()
		return t.synchronizeContext()
	}
	if m == nil {
		return err
	}
	m.users++ // or the event could be recorded again, further on, before the wait begins
	t.marks.waiters++
	t.mu.Unlock()
	err = t.registry.device.SynchronizeEvent(m.event)
	t.mu.Lock()
	if err == nil {
		t.pass(m.seq)
	}
	t.marks.waiters--
	t.release(m)
	return err
}
