package host

import (
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
)

var events table[event]

// event has passed when all its points have. Recording queues no work.
type event struct {
	index  int
	mu     sync.Mutex
	points []point
}

// lockEvent returns the event with its lock held.
func lockEvent(handle driver.Event) *event {
	e := events.all()[handle-1]
	e.mu.Lock()
	return e
}

func (d *device) CreateEvent() (driver.Event, error) {
	if err := d.Fault(); err != nil {
		return 0, err
	}
	e := events.take(func(index int) *event { return &event{index: index, points: make([]point, 0, 1)} })
	return driver.Event(e.index + 1), nil
}

func (*device) DestroyEvent(handle driver.Event) error {
	e := lockEvent(handle)
	defer e.mu.Unlock()
	e.points = e.points[:0]
	events.recycle(e.index)
	return nil
}

func (d *device) Record(handle driver.Event, s driver.Stream) error {
	e := lockEvent(handle)
	defer e.mu.Unlock()
	e.points = append(e.points[:0], d.stream(s).tail())
	return d.Fault()
}

func (d *device) RecordContext(handle driver.Event) error {
	if !d.info.ContextEvents {
		return driver.ErrNoContextEvents
	}
	e := lockEvent(handle)
	defer e.mu.Unlock()
	e.points = d.appendTails(e.points[:0])
	return d.Fault()
}

func (d *device) SynchronizeContext() error {
	for _, p := range d.appendTails(nil) {
		p.await()
	}
	return d.Fault()
}

// appendTails adds the end of each of the device's streams that has work.
func (d *device) appendTails(points []point) []point {
	for _, s := range streams.all() {
		if tail := s.tail(); !tail.passed() && s.device.Load() == d {
			points = append(points, tail)
		}
	}
	return points
}

func (d *device) Passed(handle driver.Event) (bool, error) {
	e := lockEvent(handle)
	defer e.mu.Unlock()
	passed := !slices.ContainsFunc(e.points, func(p point) bool { return !p.passed() })
	err := d.Fault()
	return passed && err == nil, err
}

func (d *device) SynchronizeEvent(handle driver.Event) error {
	e := lockEvent(handle)
	points := append(make([]point, 0, 4), e.points...)
	e.mu.Unlock()
	for _, p := range points {
		p.await()
	}
	return d.Fault()
}

func (d *device) Wait(s driver.Stream, handle driver.Event) error {
	waiter := d.stream(s)
	e := lockEvent(handle)
	defer e.mu.Unlock()
	for _, p := range e.points {
		if p.stream != waiter && !p.passed() {
			waiter.push(operation{kind: waitOp, after: p})
		}
	}
	return d.Fault()
}
