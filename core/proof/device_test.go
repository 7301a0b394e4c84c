package proof

import (
	"cmp"
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/cuda/cudatest"
	"github.com/gpupool/gpupool/core/driver/drivertest"
	"github.com/gpupool/gpupool/core/driver/host"
)

func onCUDA() bool { return strings.HasPrefix(os.Getenv("GPUPOOL_TEST_DEVICE"), "cuda") }

// openReal opens the device that the environment names, with kernels that report to d.
func openReal(t *testing.T, d *device) driver.Device {
	t.Helper()
	if onCUDA() {
		opened, err := cuda.Open(0)
		require.NoError(t, err)
		return opened
	}
	opened, err := host.Open(0)
	require.NoError(t, err)
	queue := func(s driver.Stream, addr, bytes uint64, _ bool, body func([]byte)) error {
		return opened.Enqueue(s, func() { body(drivertest.Bytes(addr, bytes)) })
	}
	return &emulator{Device: opened, queue: queue, wrong: &d.wrong}
}

// realDevice has all but its pool. It lasts until the test ends.
func realDevice(t *testing.T) *device {
	t.Helper()
	d := &device{tight: true}
	d.own = openReal(t, d)
	module, err := d.loadKernels()
	require.NoError(t, err)
	d.aside, err = d.own.CreateStream()
	require.NoError(t, err)
	d.report, err = d.own.AllocPinned(reportBytes)
	require.NoError(t, err)
	clear(drivertest.Bytes(d.report, reportBytes))
	t.Cleanup(func() {
		require.NoError(t, errors.Join(
			d.own.FreePinned(d.report), d.own.DestroyStream(d.aside), d.own.UnloadModule(module), d.own.Close()))
	})
	if onCUDA() {
		d.user = cudatest.NewUser(t, d.own.Info().Context)
	}
	return d
}

// The control: without it, kernels that checked nothing would pass every other test here.
func TestDeviceKernelsFindAWrongWord(t *testing.T) {
	d := realDevice(t)
	pool, err := core.OpenDriver(openReal(t, d), core.PoolOptions{})
	require.NoError(t, err)
	defer pool.Close()
	all := run{3, 100_003, 7, 1}
	ptr, err := pool.AllocRaw(all.to*wordBytes, 0)
	require.NoError(t, err)

	require.NoError(t, d.now(paint, uint64(ptr), all, false))
	require.NoError(t, d.now(check, uint64(ptr), all, false))
	require.NoError(t, d.verdict())

	last := run{all.to - 1, all.to, 1, 0}
	require.NoError(t, d.now(paint, uint64(ptr), last, false))
	require.NoError(t, d.now(check, uint64(ptr), all, false))
	require.Equal(t, mismatch{uint64(ptr) + last.offset(), 100_006, 1}.err(), d.verdict())
}

func TestDeviceUnderALimit(t *testing.T) {
	runOnDevice(t, realDevice(t), deviceTime(t), true)
}

func TestDeviceThatIsFull(t *testing.T) {
	if !onCUDA() {
		t.Skip("this test needs a GPU: the host's memory is not the test's to fill")
	}
	d := realDevice(t)
	// The rest is for the pool, and for what the driver needs for streams, graphs and modules.
	const pageBytes, spareBytes = 32 << 20, 128 << 20
	for {
		free, err := d.own.FreeBytes()
		require.NoError(t, err)
		if free < spareBytes+pageBytes {
			t.Logf("%d MiB are left", free>>20)
			break
		}
		page, err := d.own.CreatePage(max(pageBytes, (free-spareBytes)/8&^(pageBytes-1)))
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, d.own.ReleasePage(page)) })
	}
	runOnDevice(t, d, deviceTime(t)/4, false)
}

func deviceTime(t *testing.T) time.Duration {
	t.Helper()
	duration, err := time.ParseDuration(cmp.Or(os.Getenv("GPUPOOL_PROOF_DURATION"), "1s"))
	require.NoError(t, err)
	return duration
}

// runOnDevice runs programs until the time is over and the pool has been short of memory.
func runOnDevice(t *testing.T, d *device, duration time.Duration, limited bool) {
	t.Helper()
	const steps, mostIdlePrograms = 1000, 20
	var total tally
	pressed := func() bool { return total.pageMoves > 0 && total.shortages > 0 }
	seed := uint64(setting(t, "GPUPOOL_PROOF_SEED", 1))
	for start := time.Now(); time.Since(start) < duration || !pressed() && total.programs < mostIdlePrograms; seed++ {
		w := newWorkload(func(f failure) { t.Fatalf("GPUPOOL_PROOF_SEED=%d:\n%v", seed, f) }, seed)
		options := core.PoolOptions{StagingLimit: pick(w, []int{0, 1 << 20})}
		switch {
		case !limited:
			w.scale, w.full = 12, true
		case onCUDA():
			w.scale = 4
		}
		if limited {
			options.Limit = w.randomLimit()
		}
		w.addDevice(d, openReal(t, d), options)
		w.awaitBackground()
		for i := range uint64(steps) {
			w.step(i)
		}
		total.add(w)
		w.empty()
		w.closePools()
		w.awaitClosed()
		w.awaitDevice(d)
		w.verify()
	}
	t.Logf("%+v", total)
	require.True(t, pressed(), "the pool never had to move pages, or never ran short")
}

// awaitDevice waits for all work in the context.
func (w *workload) awaitDevice(d *device) { w.must(d.own.SynchronizeContext()) }
