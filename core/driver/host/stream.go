package host

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

const firstStream = driver.PerThread + 1

var (
	streams      table[stream]
	lastStreamID atomic.Uint64
)

// stream is a queue, with a goroutine for as long as it has work. Its counters run on when it is
// recycled, so a point stays meaningful for ever.
type stream struct {
	index  int
	worker func() // drain, bound once so that starting it allocates nothing
	device atomic.Pointer[device]
	id     atomic.Uint64

	queued, finished atomic.Uint64 // written under mu

	mu        sync.Mutex
	progress  sync.Cond
	backlog   []operation
	spare     []operation
	running   bool
	destroyed bool
}

// point is the moment at which a stream has finished a number of operations.
type point struct {
	stream *stream
	count  uint64
}

func (p point) passed() bool { return p.stream.finished.Load() >= p.count }

func (p point) await() {
	p.stream.mu.Lock()
	defer p.stream.mu.Unlock()
	for !p.passed() {
		p.stream.progress.Wait()
	}
}

func newStream(d *device) *stream {
	s := streams.take(func(index int) *stream {
		s := &stream{index: index}
		s.worker, s.progress.L = s.drain, &s.mu
		return s
	})
	s.device.Store(d)
	s.id.Store(lastStreamID.Add(1))
	return s
}

func (s *stream) tail() point { return point{s, s.queued.Load()} }

func (s *stream) push(op operation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog = append(s.backlog, op)
	s.queued.Add(1)
	if !s.running {
		s.running = true
		go s.worker()
	}
}

func (s *stream) drain() {
	d := s.device.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.backlog) > 0 {
		batch := s.backlog
		s.backlog = s.spare
		for i := range batch {
			s.mu.Unlock()
			d.run(&batch[i])
			batch[i] = operation{}
			s.mu.Lock()
			s.finished.Add(1)
			s.progress.Broadcast()
		}
		s.spare = batch[:0]
	}
	s.running = false
	s.recycleIfOver()
}

func (s *stream) destroy() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.destroyed = true
	s.recycleIfOver()
}

func (s *stream) recycleIfOver() {
	if s.destroyed && !s.running {
		s.destroyed, s.backlog, s.spare = false, nil, nil
		streams.recycle(s.index)
	}
}

// stream treats PerThread as Legacy, which only adds order.
func (d *device) stream(handle driver.Stream) *stream {
	if handle < firstStream {
		return d.legacy
	}
	return streams.all()[handle-firstStream]
}

func (d *device) CreateStream() (driver.Stream, error) {
	if err := d.Fault(); err != nil {
		return 0, err
	}
	return firstStream + driver.Stream(newStream(d).index), nil
}

func (d *device) DestroyStream(s driver.Stream) error {
	if s < firstStream {
		return fmt.Errorf("stream %d is built in, and cannot be destroyed", s)
	}
	d.stream(s).destroy()
	return nil
}

func (d *device) SynchronizeStream(s driver.Stream) error {
	d.stream(s).tail().await()
	return d.Fault()
}

func (d *device) StreamID(s driver.Stream) (uint64, error) { return d.stream(s).id.Load(), nil }

func (d *device) StreamContext(s driver.Stream) (uintptr, error) {
	return d.stream(s).device.Load().info.Context, nil
}

func (*device) Capture(driver.Stream) (uint64, error) { return 0, nil }

func (*device) OnGraphEnd(driver.Stream, func()) error {
	return fmt.Errorf("graphs need CUDA, and this is the host driver: %w", driver.ErrUnsupported)
}
