package core_test

import (
	"runtime"
	"slices"
	"time"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

const (
	// patience is how long a test waits for what should happen at once.
	patience = 10 * time.Second
	// sampleBytes is how much poke writes and peek reads.
	sampleBytes = 256
	maxSamples  = 512
)

// A watcher is the part of a rig that stalls streams and sees how far they get. It goes straight
// to the driver, so the pool learns nothing from it.
type watcher struct {
	idle    driver.Stream
	samples uint64 // pinned
	sampled uint64
	events  []driver.Event
	resumes []func()
}

func (r *rig) startWatching() {
	d := r.device
	r.idle = must(d.CreateStream())(r)
	r.samples = must(d.AllocPinned(maxSamples * sampleBytes))(r)
	r.atEnd(func() error {
		r.drain()
		for _, e := range r.events {
			r.NoError(d.DestroyEvent(e))
		}
		r.NoError(d.DestroyStream(r.idle))
		return d.FreePinned(r.samples)
	})
}

func (r *rig) handle(s core.Stream) driver.Stream {
	r.t.Helper()
	return driver.Stream(must(s.Handle())(r))
}

// stall holds back the stream's later work until resume is called.
func (r *rig) stall(s core.Stream) (resume func()) {
	r.t.Helper()
	release := drivertest.Stall(r.t, r.device, r.handle(s))
	watchdog := time.AfterFunc(patience, func() {
		r.t.Errorf("something still waits for a stalled stream after %v", patience)
		release()
	})
	resume = func() {
		watchdog.Stop()
		release()
	}
	r.resumes = append(r.resumes, resume)
	return resume
}

func (r *rig) resumeAll() {
	for _, resume := range r.resumes {
		resume()
	}
}

func (r *rig) event() driver.Event {
	e := must(r.device.CreateEvent())(r)
	r.events = append(r.events, e)
	return e
}

func (r *rig) mark(s core.Stream) driver.Event {
	r.t.Helper()
	e := r.event()
	r.NoError(r.device.Record(e, r.handle(s)))
	return e
}

// drain waits for all work in the context.
func (r *rig) drain() { r.NoError(r.device.SynchronizeContext()) }

// settle gives whatever can run the time to do so: that of many round trips to the device.
func (r *rig) settle() {
	e := r.event()
	for range 50 {
		runtime.Gosched()
		r.NoError(r.device.Fill(r.samples, 0, 1, 1, r.idle))
		r.NoError(r.device.Record(e, r.idle))
		r.NoError(r.device.SynchronizeEvent(e))
		if r.machine != nil {
			r.machine.Drain()
		}
	}
}

func (r *rig) eventually(done func() bool, otherwise string) {
	r.t.Helper()
	for deadline := time.Now().Add(patience / 2); !done(); time.Sleep(100 * time.Microsecond) {
		r.False(time.Now().After(deadline), otherwise)
		if r.machine != nil {
			r.machine.Drain()
		}
	}
}

// isHeld checks that the stream is behind a stall.
func (r *rig) isHeld(s core.Stream) {
	r.t.Helper()
	e := r.mark(s)
	r.settle()
	r.False(must(r.device.Passed(e))(r), "the stream has run ahead of work that it must follow")
}

// isFree checks that the stream gets through all its work.
func (r *rig) isFree(s core.Stream) {
	r.t.Helper()
	e := r.mark(s)
	r.eventually(func() bool { return must(r.device.Passed(e))(r) }, "the stream waits for work that it need not follow")
}

func (r *rig) isHeldIf(held bool, s core.Stream) {
	r.t.Helper()
	if held {
		r.isHeld(s)
	} else {
		r.isFree(s)
	}
}

// start makes a call on another goroutine. finish returns its error.
func (r *rig) start(call func() error) (returned func() bool, finish func() error) {
	result, begun := make(chan error, 1), make(chan struct{})
	go func() {
		close(begun)
		result <- call()
	}()
	<-begun
	returned = func() bool { return len(result) > 0 }
	return returned, func() error {
		r.t.Helper()
		select {
		case err := <-result:
			return err
		case <-time.After(2 * patience):
			r.FailNow("the call has not returned")
			return nil
		}
	}
}

// blocksUntil checks that a call succeeds, and returns only once resume has been called.
func (r *rig) blocksUntil(resume func(), call func() error) {
	r.t.Helper()
	returned, finish := r.start(call)
	r.settle()
	early := returned()
	resume()
	r.NoError(finish())
	r.False(early, "the call has returned ahead of work that it must wait for")
}

// poke queues a write to the start of some memory, as a kernel would make.
func (r *rig) poke(ptr core.Ptr, value byte, s core.Stream) {
	r.t.Helper()
	r.NoError(r.device.Fill(uint64(ptr), uint32(value), 1, sampleBytes, r.handle(s)))
}

// peek queues a read of the start of some device memory. saw waits for it, and checks what it read.
func (r *rig) peek(ptr core.Ptr, s core.Stream) (saw func(value byte)) {
	r.t.Helper()
	r.sampled++ // the first sample is settle's
	r.Less(r.sampled, uint64(maxSamples))
	sample := r.samples + r.sampled*sampleBytes
	r.NoError(r.device.Copy(sample, uint64(ptr), sampleBytes, r.handle(s)))
	read := r.mark(s)
	return func(value byte) {
		r.t.Helper()
		r.NoError(r.device.SynchronizeEvent(read))
		r.sameBytes(slices.Repeat([]byte{value}, sampleBytes), drivertest.Bytes(sample, sampleBytes))
	}
}

// read is peek under a guard.
func (r *rig) read(b core.Buffer, s core.Stream) (saw func(value byte)) {
	r.t.Helper()
	g := must(b.Read(s))(r)
	saw = r.peek(must(g.Ptr())(r), s)
	r.NoError(g.Release())
	return saw
}

// neverHandsOut checks that the stream cannot have some memory yet, nor is made to wait for it.
func (r *rig) neverHandsOut(ptr core.Ptr, bytes int, s core.Stream) {
	r.t.Helper()
	// Enough to use up a slab, so that the pool looks for more.
	ptrs := make([]core.Ptr, max(2*mib/bytes, 3))
	r.NoError(r.pool.AllocRawBatch(slices.Repeat([]int{bytes}, len(ptrs)), s, ptrs))
	for _, fresh := range ptrs {
		if overlap(ptr, bytes, fresh, bytes) {
			r.FailNow("memory was reused under pending work")
		}
	}
	// A page could also have been moved to a new address.
	for _, fresh := range ptrs[:3] {
		r.poke(fresh, 0xee, s)
	}
	r.isFree(s)
	r.NoError(r.pool.FreeRawBatch(ptrs, s))
}
