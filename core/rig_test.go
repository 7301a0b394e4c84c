package core_test

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/cuda/cudatest"
	"github.com/gpupool/gpupool/core/driver/drivertest"
	"github.com/gpupool/gpupool/core/driver/host"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A rig is a pool, and the program around it.
type rig struct {
	*require.Assertions
	t    *testing.T
	pool core.Pool
	// calls counts what the pool asks of its driver.
	calls *spy

	driver  string
	machine *sim.Machine    // nil unless the driver is sim
	device  driver.Device   // the program's own way to the pool's context
	user    drivertest.User // nil on the host driver

	watcher
	closers []func() error
}

// newRig is on the device under test.
func newRig(t *testing.T) *rig { return openRig(t, testDriver, core.PoolOptions{}) }

func newLimitedRig(t *testing.T, limit int) *rig {
	return openRig(t, testDriver, core.PoolOptions{Limit: limit})
}

// newCUDALikeRig is on a device with foreign streams, contexts and captures, and that can be filled.
func newCUDALikeRig(t *testing.T) *rig { return openRig(t, cudaLike(), core.PoolOptions{}) }

func cudaLike() string {
	if testDriver == "cuda" {
		return "cuda"
	}
	return "sim"
}

func (r *rig) needVirtualMemory() {
	if !r.device.Info().VirtualMemory {
		r.t.Skip("this test needs pages that can be remapped")
	}
}

func needCUDA(t *testing.T) {
	t.Helper()
	if testDriver != "cuda" {
		t.Skip("this test needs a GPU, and GPUPOOL_TEST_DEVICE=cuda")
	}
}

func openRig(t *testing.T, driverName string, options core.PoolOptions) *rig {
	t.Helper()
	return openRigOn(t, driverName, sim.Config{}, options)
}

// openSimRig is on a simulated machine with some peculiarity.
func openSimRig(t *testing.T, config sim.Config, options core.PoolOptions) *rig {
	t.Helper()
	return openRigOn(t, "sim", config, options)
}

func openRigOn(t *testing.T, driverName string, config sim.Config, options core.PoolOptions) *rig {
	t.Helper()
	r := &rig{Assertions: require.New(t), t: t, driver: driverName}
	if driverName == "sim" {
		config.Seed, config.Granularity, config.CapacityBytes, config.PinnedBytes = 1, 2*mib, 512*mib, 512*mib
		config.NoContextEvents = must(driver.NewestCUDAVersion())(r) < driver.ContextEventsVersion
		config.NoVirtualMemory = config.NoVirtualMemory || driver.VirtualMemoryOff()
		r.machine = sim.New(config)
	}
	r.device = r.openDevice(0)
	r.user = r.userOf(r.device)
	t.Cleanup(r.close)
	r.atEnd(r.device.Close)
	r.startWatching()
	r.calls = &spy{Device: r.openDevice(0)}
	r.pool = r.openPool(r.calls, options)
	return r
}

func (r *rig) openDevice(ordinal int) driver.Device {
	switch r.driver {
	case "sim":
		return must(r.machine.Open(ordinal))(r)
	case "cuda":
		return must(cuda.Open(ordinal))(r)
	}
	r.Equal("host", r.driver, "GPUPOOL_TEST_DEVICE names no driver")
	return must(host.Open(ordinal))(r)
}

func (r *rig) userOf(d driver.Device) drivertest.User {
	switch r.driver {
	case "sim":
		return d.(*sim.Device).User()
	case "cuda":
		return cudatest.NewUser(r.t, d.Info().Context)
	}
	return nil
}

// openPool returns a pool that is checked and closed when the test ends.
func (r *rig) openPool(d driver.Device, options core.PoolOptions) core.Pool {
	p := must(core.OpenDriver(d, options))(r)
	r.atEnd(func() error {
		if _, err := p.Stats(); err == nil {
			assert.NoError(r.t, p.Check())
		}
		return p.Close()
	})
	return p
}

// secondPool shares the context of the first.
func (r *rig) secondPool() core.Pool { return r.openPool(r.openDevice(0), core.PoolOptions{}) }

// atEnd has closer called after every stall has ended, and before the closers given earlier.
func (r *rig) atEnd(closer func() error) { r.closers = append(r.closers, closer) }

func (r *rig) close() {
	r.resumeAll()
	for _, closer := range slices.Backward(r.closers) {
		assert.NoError(r.t, closer())
	}
	if r.machine == nil {
		return
	}
	if !r.t.Failed() {
		r.eventually(func() bool { return r.machine.Live() == sim.Resources{} }, "the pool has not given everything back")
		r.NoError(r.machine.Close())
	}
	r.NoError(r.machine.Err())
}

// spy counts the driver calls that cost the most.
type spy struct {
	driver.Device
	records, waits, copies, allocations atomic.Int64
	closed                              atomic.Bool
}

func (s *spy) Record(e driver.Event, on driver.Stream) error {
	s.records.Add(1)
	return s.Device.Record(e, on)
}

func (s *spy) Wait(waiter driver.Stream, e driver.Event) error {
	s.waits.Add(1)
	return s.Device.Wait(waiter, e)
}

func (s *spy) Copy(dst, src, bytes uint64, on driver.Stream) error {
	s.copies.Add(1)
	return s.Device.Copy(dst, src, bytes, on)
}

func (s *spy) CreatePage(bytes uint64) (driver.Page, error) {
	s.allocations.Add(1)
	return s.Device.CreatePage(bytes)
}

func (s *spy) AllocWhole(bytes uint64) (uint64, error) {
	s.allocations.Add(1)
	return s.Device.AllocWhole(bytes)
}

func (s *spy) AllocPinned(bytes uint64) (uint64, error) {
	s.allocations.Add(1)
	return s.Device.AllocPinned(bytes)
}

func (s *spy) Close() error {
	defer s.closed.Store(true)
	return s.Device.Close()
}

// during is how far a counter rises in do.
func during(counter *atomic.Int64, do func()) int {
	before := counter.Load()
	do()
	return int(counter.Load() - before)
}

// must is the value of a call that may not fail: must(call())(r).
func must[T any](value T, err error) func(*rig) T {
	return func(r *rig) T {
		r.t.Helper()
		r.NoError(err)
		return value
	}
}

func errOf[T any](_ T, err error) error { return err }

// refused checks an error's kind, and that it names the cause.
func (r *rig) refused(err error, code core.Code, causes ...string) {
	r.t.Helper()
	r.ErrorIs(err, code)
	for _, cause := range causes {
		r.ErrorContains(err, cause)
	}
}

func (r *rig) stream() core.Stream { return must(r.pool.NewStream())(r) }

func (r *rig) stats() core.Stats { return must(r.pool.Stats())(r) }

// usage is the part of the statistics that says where the memory is now.
type usage struct{ live, pending, cached, reserved, pinned int }

func (r *rig) usage() usage {
	s := r.stats()
	return usage{s.LiveBytes, s.PendingBytes, s.CachedBytes, s.ReservedBytes, s.PinnedBytes}
}

func (r *rig) raw(bytes int, s core.Stream) core.Ptr {
	r.t.Helper()
	return must(r.pool.AllocRaw(bytes, s))(r)
}

func (r *rig) alloc(bytes int, s core.Stream) core.Buffer {
	r.t.Helper()
	return must(r.pool.Alloc(bytes, 1, s, core.BufferOptions{}))(r)
}

var pinned = core.BufferOptions{Memory: core.MemoryPinned}

func (r *rig) allocPinned(bytes int) core.Buffer {
	r.t.Helper()
	return must(r.pool.Alloc(bytes, 1, 0, pinned))(r)
}

// filled returns a buffer with no work under way.
func (r *rig) filled(bytes int, value byte, s core.Stream) core.Buffer {
	r.t.Helper()
	b := r.alloc(bytes, s)
	r.fill(b, value, s)
	r.NoError(b.Synchronize())
	return b
}

func (r *rig) fill(b core.Buffer, value byte, s core.Stream) {
	r.t.Helper()
	r.NoError(b.Fill([]byte{value}, s))
}

// touch releases a new guard at once, and returns the address that it gave.
func (r *rig) touch(g core.Guard, err error) core.Ptr {
	r.t.Helper()
	r.NoError(err)
	ptr := must(g.Ptr())(r)
	r.NoError(g.Release())
	return ptr
}

func (r *rig) download(b core.Buffer) []byte {
	r.t.Helper()
	out := make([]byte, must(b.Info())(r).Bytes)
	r.NoError(b.Download(out, 0))
	return out
}

// holds checks that every byte of a buffer has one value.
func (r *rig) holds(b core.Buffer, value byte) {
	r.t.Helper()
	got := r.download(b)
	r.sameBytes(slices.Repeat([]byte{value}, len(got)), got)
}

// sameBytes reports only the first difference.
func (r *rig) sameBytes(want, got []byte) {
	r.t.Helper()
	r.Equal(len(want), len(got), "lengths")
	if string(want) == string(got) {
		return
	}
	for i := range want {
		if want[i] != got[i] {
			r.FailNow("wrong contents", "byte %d of %d is %d, not %d", i, len(want), got[i], want[i])
		}
	}
}

// noise is bytes that show any shift or swap.
func noise(bytes, seed int) []byte {
	data := make([]byte, bytes)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

func overlap(a core.Ptr, aBytes int, b core.Ptr, bBytes int) bool {
	return a < b+core.Ptr(bBytes) && b < a+core.Ptr(aBytes)
}
