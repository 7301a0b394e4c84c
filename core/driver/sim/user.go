package sim

import (
	"cmp"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

// User is the program around the pool, in a device's context. Its calls are checked as the
// driver's are, but neither counted nor failed on purpose, and it may outlive the device.
type User struct{ d *Device }

var _ drivertest.User = User{}

// User returns the user of the device's context.
func (d *Device) User() User { return User{d} }

func (u User) onStream(call string, handle driver.Stream, body func(*stream) error) error {
	return u.d.m.do(call, u.d.withStream(handle, body))
}

// CreateStream implements drivertest.User.
func (u User) CreateStream() (driver.Stream, error) { return u.createStream(false) }

// CreateBlockingStream implements drivertest.User.
func (u User) CreateBlockingStream() (driver.Stream, error) { return u.createStream(true) }

func (u User) createStream(blocking bool) (driver.Stream, error) {
	return get(u.d.m.do, "User.CreateStream", func() (driver.Stream, error) {
		return u.d.createStream(true, blocking), nil
	})
}

// DestroyStream implements drivertest.User.
func (u User) DestroyStream(handle driver.Stream) error {
	return u.onStream("User.DestroyStream", handle, func(s *stream) error { return u.d.m.destroyStream(s, true) })
}

// Synchronize blocks until the stream is idle.
func (u User) Synchronize(handle driver.Stream) error {
	return u.onStream("User.Synchronize", handle, u.d.m.synchronize)
}

// SwitchThread makes driver.PerThread mean the stream of that thread from now on. At first it is thread 0's.
func (u User) SwitchThread(thread int) {
	m, c := u.d.m, u.d.context
	m.mu.Lock()
	defer m.mu.Unlock()
	m.switchThread(c, thread)
}

// Read queues a kernel that reads a range. kernel must not keep data, nor use the machine.
func (u User) Read(handle driver.Stream, addr, bytes uint64, kernel func(data []byte)) error {
	return u.launch(handle, work{name: "Read", src: span{addr, bytes}, run: func(_, src pieces) {
		kernel(src.load())
	}})
}

// Write queues a kernel that changes a range. kernel must not keep data, nor use the machine.
func (u User) Write(handle driver.Stream, addr, bytes uint64, kernel func(data []byte)) error {
	return u.launch(handle, work{name: "Write", dst: span{addr, bytes}, run: func(dst, _ pieces) {
		data := dst.load()
		kernel(data)
		dst.store(data)
	}})
}

// Touch queues a kernel that counts as an access to a range, and costs nothing however large that is.
func (u User) Touch(handle driver.Stream, addr, bytes uint64, write bool) error {
	w := work{name: "Touch", src: span{addr, bytes}, run: func(_, _ pieces) {}}
	if write {
		w.dst, w.src = w.src, w.dst
	}
	return u.launch(handle, w)
}

func (u User) launch(handle driver.Stream, w work) error {
	return u.onStream(w.name, handle, func(s *stream) error { return u.d.queue(s, w) })
}

// ReadNow fills data from device or pinned memory at once, as the holder of a blocking guard may.
// It is a race unless the host knows that the last write has finished.
func (u User) ReadNow(addr uint64, data []byte) error {
	return u.onHost("ReadNow", span{addr, uint64(len(data))}, false, func(ps pieces) { copy(data, ps.load()) })
}

// WriteNow is the counterpart of ReadNow.
func (u User) WriteNow(addr uint64, data []byte) error {
	return u.onHost("WriteNow", span{addr, uint64(len(data))}, true, func(ps pieces) { ps.store(data) })
}

func (u User) onHost(call string, s span, write bool, touch func(pieces)) error {
	m := u.d.m
	return m.do(call, func() error {
		ps, err := m.translate(s)
		if err == nil {
			m.checkHost(ps, write)
			touch(ps)
		}
		return err
	})
}

// Position returns the end of the work queued on the stream so far.
func (u User) Position(handle driver.Stream) (p Position, err error) {
	err = u.onStream("Position", handle, func(s *stream) error {
		p = s.tail()
		return nil
	})
	return p, err
}

// Follows says whether work queued on the stream from now on is sure to run after p.
func (u User) Follows(handle driver.Stream, p Position) (follows bool, err error) {
	err = u.onStream("Follows", handle, func(s *stream) error {
		follows = s.follows(p)
		return nil
	})
	return follows, err
}

// WaitsFor says whether p could hold the stream up: it follows p, and the host does not know that
// p has passed. Where nothing calls for that, it is false order.
func (u User) WaitsFor(handle driver.Stream, p Position) (waits bool, err error) {
	err = u.onStream("WaitsFor", handle, func(s *stream) error {
		waits = s.follows(p) && !p.known()
		return nil
	})
	return waits, err
}

// Moment is some positions and all that they follow. The zero Moment has always been reached.
type Moment struct {
	machine *Machine
	clock   clock
}

// Join is the first moment that follows both.
func (m Moment) Join(other Moment) Moment {
	machine := cmp.Or(m.machine, other.machine)
	if machine == nil {
		return Moment{}
	}
	machine.mu.Lock()
	defer machine.mu.Unlock()
	return Moment{machine, m.clock.join(other.clock)}
}

// Known says whether the host knows that the moment has been reached.
func (m Moment) Known() bool { return len(m.Join(Moment{}).clock) == 0 }

// Moment returns the end of the work queued on the stream so far, with all that it waits for.
func (u User) Moment(handle driver.Stream) (m Moment, err error) {
	err = u.onStream("Moment", handle, func(s *stream) error {
		m = Moment{u.d.m, s.now()}
		return nil
	})
	return m, err
}

// WaitsBeyond returns the positions that the stream WaitsFor and that allowed does not follow.
func (u User) WaitsBeyond(handle driver.Stream, allowed Moment) (extra []Position, err error) {
	err = u.onStream("WaitsBeyond", handle, func(s *stream) error {
		for _, p := range s.waited {
			if p.stream != s && !p.known() && !allowed.clock.covers(p) {
				extra = append(extra, p)
			}
		}
		return nil
	})
	return extra, err
}
