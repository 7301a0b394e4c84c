package sim

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/core/driver"
)

var (
	errInvalidated  = fmt.Errorf("%w on the stream, and an earlier error has invalidated it", driver.ErrCapturing)
	errNotCapturing = errors.New("the stream is not capturing")
)

// capture is a graph in the making.
type capture struct {
	id          uint64
	streams     []*stream // the first began it; the others joined by waiting
	nodes       []node
	onEnd       []func()
	invalidated bool
	ended       bool
}

type node struct {
	work  work
	lane  int // the index of the stream that it was captured on
	after []int
}

// branch is one stream's part in a capture.
type branch struct {
	*capture
	lane int
	// frontier lists the nodes that the stream's next one comes after. It is never changed in place.
	frontier []int
}

func (c *capture) enlist(s *stream) {
	s.capturing = &branch{capture: c, lane: len(c.streams)}
	c.streams = append(c.streams, s)
}

func (c *capture) health() error {
	if c.invalidated {
		return errInvalidated
	}
	return nil
}

func (b *branch) add(w work) error {
	b.nodes = append(b.nodes, node{w, b.lane, b.frontier})
	b.frontier = []int{len(b.nodes) - 1}
	return b.health()
}

func (b *branch) record(e *event) error {
	if !b.invalidated {
		e.recording = recording{recorded: true, capture: b.capture, nodes: b.frontier}
	}
	return b.health()
}

func (m *Machine) waitInCapture(s *stream, e *event) error {
	switch {
	case s.capturing != nil && s.capturing.capture != e.capture:
		return m.breakCapture(s.capturing.capture, "%v waits on an event from outside it", s)
	case e.capture.ended:
		return m.breakCapture(e.capture, "an event recorded in it is awaited after its end")
	case s == s.context.legacy:
		return m.breakCapture(e.capture, "the legacy stream waits on an event recorded in it")
	case s.capturing == nil:
		e.capture.enlist(s)
	}
	s.capturing.frontier = slices.Concat(s.capturing.frontier, e.nodes)
	slices.Sort(s.capturing.frontier)
	s.capturing.frontier = slices.Compact(s.capturing.frontier)
	return e.capture.health()
}

// joined says whether all nodes come before the end of the stream that began the capture.
func (c *capture) joined() bool {
	reached := make([]bool, len(c.nodes))
	mark := func(nodes []int) {
		for _, i := range nodes {
			reached[i] = true
		}
	}
	mark(c.streams[0].capturing.frontier)
	for i, n := range slices.Backward(c.nodes) {
		if !reached[i] {
			return false
		}
		mark(n.after)
	}
	return true
}

func (m *Machine) breakCapture(c *capture, format string, args ...any) error {
	c.invalidated = true
	return m.report(BrokenCapture, "capture %d: %s", c.id, fmt.Sprintf(format, args...))
}

func (m *Machine) notCapturing(s *stream) error {
	if s.capturing == nil {
		return nil
	}
	return m.breakCapture(s.capturing.capture, "%v is part of it", s)
}

// blockingCapture returns a capture that makes the legacy stream unusable, if there is one.
func (c *context) blockingCapture() *capture {
	for _, capture := range c.captures {
		if slices.ContainsFunc(capture.streams, func(s *stream) bool { return s.blocking }) {
			return capture
		}
	}
	return nil
}

// Capture implements driver.Streams.
func (d *Device) Capture(handle driver.Stream) (id uint64, err error) {
	err = d.onStream("Capture", handle, func(s *stream) error {
		switch {
		case s == s.context.legacy && s.context.blockingCapture() != nil:
			return fmt.Errorf("%w on a stream that synchronizes with the legacy stream", driver.ErrCapturing)
		case s.capturing == nil:
			return nil
		case s.capturing.invalidated:
			return errInvalidated
		}
		id = s.capturing.id
		return nil
	})
	return id, err
}

// OnGraphEnd implements driver.Streams.
func (d *Device) OnGraphEnd(handle driver.Stream, done func()) error {
	return d.onStream("OnGraphEnd", handle, func(s *stream) error {
		switch {
		case s.capturing == nil:
			return errNotCapturing
		case s.capturing.invalidated:
			return errInvalidated
		}
		s.capturing.onEnd = append(s.capturing.onEnd, done)
		return nil
	})
}
