package sim

import (
	"fmt"

	"github.com/gpupool/gpupool/core/driver"
)

type handles struct {
	lastID  uint64
	streams map[driver.Stream]*stream
	// freeStreams is a stack: as in CUDA, the next stream gets the handle destroyed last.
	freeStreams []driver.Stream
	events      map[driver.Event]*event
}

func (h *handles) newID() uint64 {
	h.lastID++
	return h.lastID
}

type stream struct {
	id        uint64
	handle    driver.Stream // 0 for those that run parts of a graph
	context   *context
	foreign   bool
	blocking  bool // whether it synchronizes with the legacy stream
	destroyed bool

	queue          []operation
	inHostFunction bool
	// Counts of operations. known, which is the host's clock, never exceeds finished.
	queued, finished, known uint64
	// waited is what its later work comes after.
	waited clock

	capturing *branch
}

func (m *Machine) newStream(c *context) *stream {
	s := &stream{id: m.newID(), context: c}
	c.streams[s] = struct{}{}
	return s
}

func (s *stream) String() string { return fmt.Sprintf("stream %#x (id %d)", s.handle, s.id) }

func (s *stream) tail() Position { return Position{s, s.queued} }

// now is the moment at which everything queued so far has run.
func (s *stream) now() clock { return s.waited.join(clock{s.tail()}) }

// follows says whether the stream's later work is ordered after p.
func (s *stream) follows(p Position) bool { return p.stream == s || p.known() || s.waited.covers(p) }

func (s *stream) retire() {
	s.destroyed = true
	s.forgetIfOver()
}

func (s *stream) forgetIfOver() {
	if s.destroyed && s.tail().known() {
		s.waited = nil
		delete(s.context.streams, s)
	}
}

func (m *Machine) wait(s *stream, moment clock) {
	if len(moment) > 0 {
		s.waited = s.waited.join(moment)
		m.push(s, operation{after: moment})
	}
}

// gather returns the moment at which the chosen streams have run everything queued so far.
func (c *context) gather(chosen func(*stream) bool) clock {
	var moment clock
	for s := range c.streams {
		if !s.tail().known() && chosen(s) {
			moment = moment.join(s.now())
		}
	}
	return moment
}

// prepare comes before anything is queued: it adds the waits that the legacy stream implies.
func (m *Machine) prepare(s *stream) error {
	c := s.context
	switch {
	case s.blocking:
		m.wait(s, c.legacy.now())
	case s == c.legacy:
		if capture := c.blockingCapture(); capture != nil {
			return m.breakCapture(capture, "the legacy stream is used while a blocking stream captures")
		}
		m.wait(s, c.gather(func(other *stream) bool { return other.blocking }))
	}
	return nil
}

// stream resolves a handle, which may belong to any context unless it is built in.
func (d *Device) stream(handle driver.Stream) (*stream, error) {
	switch handle {
	case 0, driver.Legacy:
		return d.context.legacy, nil
	case driver.PerThread:
		return d.context.perThread, nil
	}
	if s := d.m.streams[handle]; s != nil {
		return s, nil
	}
	return nil, d.m.report(BadHandle, "stream %#x", handle)
}

// onStream makes a driver call that names a stream.
func (d *Device) onStream(call string, handle driver.Stream, body func(*stream) error) error {
	return d.do(call, d.withStream(handle, body))
}

func (d *Device) withStream(handle driver.Stream, body func(*stream) error) func() error {
	return func() error {
		s, err := d.stream(handle)
		if err != nil {
			return err
		}
		return body(s)
	}
}

func (d *Device) createStream(foreign, blocking bool) driver.Stream {
	m := d.m
	s := m.newStream(d.context)
	s.foreign, s.blocking = foreign, blocking
	if last := len(m.freeStreams) - 1; last >= 0 {
		s.handle, m.freeStreams = m.freeStreams[last], m.freeStreams[:last]
	} else {
		s.handle = driver.Stream(len(m.streams)+1) << 8
	}
	m.streams[s.handle] = s
	return s.handle
}

func (m *Machine) destroyStream(s *stream, foreign bool) error {
	if s.handle <= driver.PerThread || s.foreign != foreign {
		return m.report(BadHandle, "%v is not the caller's to destroy", s)
	}
	if err := m.notCapturing(s); err != nil {
		return err
	}
	delete(m.streams, s.handle)
	m.freeStreams = append(m.freeStreams, s.handle)
	s.retire()
	return nil
}

func (m *Machine) synchronize(s *stream) error {
	if err := m.notCapturing(s); err != nil {
		return err
	}
	if err := m.prepare(s); err != nil {
		return err
	}
	return m.await(s.context, s.now())
}

// CreateStream implements driver.Streams.
func (d *Device) CreateStream() (driver.Stream, error) {
	return get(d.do, "CreateStream", func() (driver.Stream, error) {
		d.m.live.Streams++
		return d.createStream(false, false), nil
	})
}

// DestroyStream implements driver.Streams.
func (d *Device) DestroyStream(handle driver.Stream) error {
	return d.onStream("DestroyStream", handle, func(s *stream) error {
		err := d.m.destroyStream(s, false)
		if err == nil {
			d.m.live.Streams--
		}
		return err
	})
}

// SynchronizeStream implements driver.Streams.
func (d *Device) SynchronizeStream(handle driver.Stream) error {
	return d.onStream("SynchronizeStream", handle, d.m.synchronize)
}

// StreamID implements driver.Streams.
func (d *Device) StreamID(handle driver.Stream) (id uint64, err error) {
	err = d.onStream("StreamID", handle, func(s *stream) error {
		id = s.id
		return d.m.notCapturing(s)
	})
	return id, err
}

// StreamContext implements driver.Streams.
func (d *Device) StreamContext(handle driver.Stream) (context uintptr, err error) {
	err = d.onStream("StreamContext", handle, func(s *stream) error {
		context = s.context.id
		return nil
	})
	return context, err
}

// Stall holds back the stream's later work until resume is called.
func (d *Device) Stall(handle driver.Stream) (resume func(), err error) {
	m, stalled := d.m, true
	err = m.do("Stall", d.withStream(handle, func(s *stream) error {
		if err := m.notCapturing(s); err != nil {
			return err
		}
		m.push(s, operation{stalled: &stalled})
		return nil
	}))
	return func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		stalled = false
		m.changed.Broadcast()
	}, err
}
