package sim

import "github.com/gpupool/gpupool/core/driver"

// event handles are never reused, so that every use of a stale one is caught.
type event struct {
	context *context
	recording
}

// recording is the state that the last Record left: a moment, or nodes of a capture.
type recording struct {
	recorded bool
	moment   clock
	polls    int
	capture  *capture
	nodes    []int
}

func (d *Device) onEvent(call string, handle driver.Event, body func(*event) error) error {
	return d.do(call, func() error {
		e := d.m.events[handle]
		if e == nil {
			return d.m.report(BadHandle, "event %#x", handle)
		}
		return body(e)
	})
}

// CreateEvent implements driver.Events.
func (d *Device) CreateEvent() (driver.Event, error) {
	return get(d.do, "CreateEvent", func() (driver.Event, error) {
		handle := driver.Event(d.m.newID())
		d.m.events[handle] = &event{context: d.context}
		d.m.live.Events++
		return handle, nil
	})
}

// DestroyEvent implements driver.Events.
func (d *Device) DestroyEvent(handle driver.Event) error {
	return d.onEvent("DestroyEvent", handle, func(*event) error {
		delete(d.m.events, handle)
		d.m.live.Events--
		return nil
	})
}

// Record implements driver.Events.
func (d *Device) Record(handle driver.Event, on driver.Stream) error {
	m := d.m
	return d.onEvent("Record", handle, func(e *event) error {
		s, err := d.stream(on)
		switch {
		case err != nil:
			return err
		case s.context != e.context:
			return m.report(WrongContext, "event %#x is not of the context of %v", handle, s)
		case s.capturing != nil:
			return s.capturing.record(e)
		}
		if err := m.prepare(s); err != nil {
			return err
		}
		// Even on an idle stream, an event takes time to pass.
		m.push(s, operation{})
		e.recording = recording{recorded: true, moment: s.now()}
		return nil
	})
}

// RecordContext implements driver.Events.
func (d *Device) RecordContext(handle driver.Event) error {
	return d.onEvent("RecordContext", handle, func(e *event) (err error) {
		if d.m.config.NoContextEvents {
			return driver.ErrNoContextEvents
		}
		if e.context != d.context {
			return d.m.report(WrongContext, "event %#x is of another context", handle)
		}
		for _, capture := range d.context.captures {
			err = d.m.breakCapture(capture, "the whole context is recorded")
		}
		if err == nil {
			e.recording = recording{recorded: true, moment: d.context.gather(func(*stream) bool { return true })}
		}
		return err
	})
}

// SynchronizeContext implements driver.Events.
func (d *Device) SynchronizeContext() error {
	return d.do("SynchronizeContext", func() (err error) {
		for _, capture := range d.context.captures {
			err = d.m.breakCapture(capture, "the whole context is synchronized")
		}
		if err != nil {
			return err
		}
		return d.m.await(d.context, d.context.gather(func(*stream) bool { return true }))
	})
}

// Passed implements driver.Events. Each poll of a recording may run twice as much as the last.
func (d *Device) Passed(handle driver.Event) (passed bool, err error) {
	m := d.m
	err = d.onEvent("Passed", handle, func(e *event) error {
		if e.capture != nil {
			return m.breakCapture(e.capture, "an event recorded in it is queried")
		}
		moment, steps := e.moment, 0
		if polls := e.polls - m.config.IdlePolls; polls >= 0 {
			steps = m.random.IntN(2 << min(polls, 20))
		}
		e.polls++
		for steps > 0 && m.stepToward(moment) {
			steps--
		}
		if err := m.health(e.context); err != nil {
			return err
		}
		if passed = moment.reached(); passed {
			moment.learn()
		}
		return nil
	})
	return passed, err
}

// SynchronizeEvent implements driver.Events.
func (d *Device) SynchronizeEvent(handle driver.Event) error {
	return d.onEvent("SynchronizeEvent", handle, func(e *event) error {
		if e.capture != nil {
			return d.m.breakCapture(e.capture, "an event recorded in it is awaited on the host")
		}
		return d.m.await(e.context, e.moment)
	})
}

// Wait implements driver.Events.
func (d *Device) Wait(waiter driver.Stream, handle driver.Event) error {
	m := d.m
	return d.onEvent("Wait", handle, func(e *event) error {
		s, err := d.stream(waiter)
		switch {
		case err != nil || !e.recorded:
			return err
		case e.capture != nil || s.capturing != nil:
			return m.waitInCapture(s, e)
		}
		if err := m.prepare(s); err != nil {
			return err
		}
		m.wait(s, e.moment)
		return nil
	})
}
