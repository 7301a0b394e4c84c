package core

import (
	"errors"
	"maps"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// maxBorrowedStreams bounds the streams that are not lasting in a streamTable. Nothing tells when
// one ends, so a full table drops them all. A stream that is then named again starts a new lane, and
// gets the memory that it had freed only as any other stream would.
const maxBorrowedStreams = 1024

// A streamTable finds a framework's streams by the driver's handles. Reading it takes no lock.
type streamTable struct {
	legacy atomic.Pointer[lane] // spares most allocations the map
	all    atomic.Pointer[map[streamName]*stream]

	mu     sync.Mutex
	closed bool
}

// A streamName is a handle, or for a per-thread stream, the thread's id negated.
type streamName int64

func nameOf(handle driver.Stream) streamName {
	if handle == driver.PerThread {
		return streamName(-unix.Gettid())
	}
	return streamName(handle)
}

// glance is enterStream for work that cannot touch the driver, and so needs no hold on the lane.
// vouched is what the C library said of the handle. It returns nil wherever there is more to find out.
func (t *streamTable) glance(handle uintptr, vouched, lasting bool) *lane {
	if driver.Stream(handle) <= driver.Legacy {
		return t.legacy.Load()
	}
	if !vouched {
		return nil
	}
	s := t.load()[nameOf(driver.Stream(handle))]
	if s == nil || lasting && !s.lasting {
		return nil
	}
	l := s.lane.Load()
	if l == nil || !s.lasting && !watch.FoundID(handle, l.id) {
		return nil
	}
	return l
}

func (t *streamTable) load() map[streamName]*stream {
	if all := t.all.Load(); all != nil {
		return *all
	}
	return nil
}

// enterStream finds out which stream has the handle and what it is doing, and holds that lane for
// one call. It fails with errClosed if the framework is.
func (f *framework) enterStream(handle uintptr, lasting bool) (*lane, error) {
	key := laneKey{stream: max(driver.Stream(handle), driver.Legacy), framework: f}
	name := nameOf(key.stream)
	switch key.stream {
	case driver.Legacy:
		lasting = true
	case driver.PerThread:
		key.thread, lasting = int(-name), false
	}
	for !f.closed.Load() {
		if s := f.streams.load()[name]; s != nil && (s.lasting || !lasting) {
			if l, err := s.enter(false); !errors.Is(err, errClosed) {
				return l, err
			}
		}
		if err := f.meet(name, key, lasting); err != nil {
			return nil, err
		}
	}
	return nil, errClosed
}

func (f *framework) meet(name streamName, key laneKey, lasting bool) error {
	entered, err := f.pool.enter()
	if err != nil {
		return err
	}
	defer entered.leave()
	if key.stream != driver.Legacy {
		if err := f.pool.refuseForeign(); err != nil {
			return err
		}
	}
	l, err := f.pool.foreignLane(key, lasting)
	if err != nil {
		return err
	}
	for _, displaced := range f.streams.put(name, l.newStream(lasting)) {
		displaced.close()
	}
	return nil
}

// put returns the streams that the table no longer has, which may be s itself.
func (t *streamTable) put(name streamName, s *stream) (displaced []*stream) {
	t.mu.Lock()
	defer t.mu.Unlock()
	known := t.load()[name]
	if t.closed || known != nil && (known.lasting || !s.lasting) {
		return []*stream{s}
	}
	all := map[streamName]*stream{}
	maps.Copy(all, t.load())
	full := len(all) >= maxBorrowedStreams
	maps.DeleteFunc(all, func(_ streamName, old *stream) bool {
		goes := old == known || full && !old.lasting
		if goes {
			displaced = append(displaced, old)
		}
		return goes
	})
	all[name] = s
	t.all.Store(&all)
	if name == streamName(driver.Legacy) {
		t.legacy.Store(s.lane.Load())
	}
	return displaced
}

func (t *streamTable) close() {
	t.mu.Lock()
	all := t.load()
	t.closed = true
	t.all.Store(nil)
	t.legacy.Store(nil)
	t.mu.Unlock()
	for _, s := range all {
		s.close()
	}
}

// forsake lets the lasting streams be destroyed before the framework is closed.
func (f *framework) forsake() {
	for _, s := range f.streams.load() {
		s.forsake()
	}
}
