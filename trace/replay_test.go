package trace_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/host"
	"github.com/gpupool/gpupool/trace"
)

const mib = 1 << 20

var testDevice = cmp.Or(os.Getenv("GPUPOOL_TEST_DEVICE"), "host")

func openPool(t *testing.T, limit int) core.Pool {
	t.Helper()
	pool, err := core.Open(testDevice, core.PoolOptions{Limit: limit})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pool.Close()) })
	return pool
}

// openAltered opens a pool on a host device that alter has wrapped.
func openAltered(t *testing.T, alter func(driver.Device) driver.Device) core.Pool {
	t.Helper()
	device, err := host.Open(0)
	require.NoError(t, err)
	pool, err := core.OpenDriver(alter(device), core.PoolOptions{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pool.Close()) })
	return pool
}

func requireNothingLive(t *testing.T, pool core.Pool) {
	t.Helper()
	stats, err := pool.Stats()
	require.NoError(t, err)
	require.Zero(t, stats.LiveBytes)
	require.NoError(t, pool.Check())
}

// churn has blocks from 0 bytes to 64 MiB, allocated and freed on any of three streams.
func churn(t *testing.T, seed uint64) *trace.Trace {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	var rows strings.Builder
	var live [24]bool
	for range 3000 {
		id := random.IntN(len(live))
		if live[id] = !live[id]; live[id] {
			fmt.Fprintf(&rows, "alloc,%d,%d,%d\n", id, random.IntN(1<<random.IntN(27)), random.IntN(3))
		} else {
			fmt.Fprintf(&rows, "free,%d,,%d\n", id, random.IntN(3))
		}
	}
	return read(t, head+rows.String())
}

func TestReplayKeepsMarksAndLeavesNothing(t *testing.T) {
	for seed, runAhead := range []bool{false, true} {
		pool, history := openPool(t, 0), churn(t, uint64(seed))
		var progress []int
		result, err := trace.Replay(pool, history, trace.Options{
			Verify: true, RunAhead: runAhead, Progress: func(events int) { progress = append(progress, events) },
		})
		require.NoError(t, err)
		assert.GreaterOrEqual(t, result.PeakReservedBytes, history.PeakLiveBytes)
		assert.Greater(t, result.Marks, len(history.Blocks))
		assert.Equal(t, []int{0, 1024, 2048}, progress)
		requireNothingLive(t, pool)
	}
}

func TestMarksCoverBothEndsAndEveryPage(t *testing.T) {
	for bytes, marks := range map[int]int{0: 0, 3: 1, 8: 1, 9: 2, 4096: 2, 64 * mib: 33, 64*mib + 1: 33, 64*mib + 9: 34} {
		history := read(t, fmt.Sprintf("%salloc,1,%d,0\n", head, bytes))
		result, err := trace.Replay(openPool(t, 0), history, trace.Options{Verify: true})
		require.NoError(t, err)
		assert.Equal(t, marks, result.Marks, "%d bytes", bytes)
	}
}

// misMapping maps its second page again in place of its third, as a wrong page move would.
type misMapping struct {
	driver.Device
	mutex  sync.Mutex
	mapped []driver.Page
}

func (d *misMapping) Map(addr, bytes uint64, page driver.Page) error {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if d.mapped = append(d.mapped, page); len(d.mapped) == 3 {
		page = d.mapped[1]
	}
	return d.Device.Map(addr, bytes, page)
}

func TestVerifyFindsAWrongPageInsideABlock(t *testing.T) {
	allocated := fmt.Sprintf("%salloc,1,%d,0\n", head, 256*mib)
	for _, text := range []string{allocated, allocated + "free,1,,0\n"} {
		pool := openAltered(t, func(d driver.Device) driver.Device { return &misMapping{Device: d} })
		_, err := trace.Replay(pool, read(t, text), trace.Options{Verify: true})
		require.ErrorIs(t, err, trace.ErrCorrupt)
		require.ErrorContains(t, err, "allocated on line 2")
	}
}

type waitCounting struct {
	driver.Device
	waits *atomic.Int64
}

func (d waitCounting) SynchronizeStream(s driver.Stream) error {
	d.waits.Add(1)
	return d.Device.SynchronizeStream(s)
}

func TestRunAheadLeavesOutTheWaitAtEachChangeOfStream(t *testing.T) {
	waits := func(runAhead bool) int64 {
		var count atomic.Int64
		pool := openAltered(t, func(d driver.Device) driver.Device { return waitCounting{d, &count} })
		history := read(t, head+"alloc,1,8,0\nalloc,2,8,0\nalloc,3,8,1\nalloc,4,8,0\nalloc,5,8,1\n")
		_, err := trace.Replay(pool, history, trace.Options{RunAhead: runAhead})
		require.NoError(t, err)
		return count.Load()
	}
	assert.EqualValues(t, 3, waits(false)-waits(true))
}

func TestTraceOverTheLimitNamesItsLine(t *testing.T) {
	pool := openPool(t, 64*mib)
	history := read(t, fmt.Sprintf("%salloc,1,%d,0\nalloc,2,%[2]d,0\n", head, 40*mib))
	_, err := trace.Replay(pool, history, trace.Options{Verify: true})
	require.ErrorIs(t, err, core.ErrOutOfMemory)
	require.ErrorContains(t, err, "line 3: ")
	requireNothingLive(t, pool)
}

func TestFitFindsTheSmallestLimit(t *testing.T) {
	device, err := openPool(t, 0).Info()
	require.NoError(t, err)
	// Holes smaller than any page put the answer well above the live bytes.
	var rows strings.Builder
	for id := range 100 {
		fmt.Fprintf(&rows, "alloc,%d,%d,0\n", id, 3*mib/2)
	}
	for id := 0; id < 100; id += 2 {
		fmt.Fprintf(&rows, "free,%d,,0\n", id)
	}
	history := read(t, fmt.Sprintf("%s%salloc,100,%d,0\n", head, rows.String(), 75*mib))

	limit, result, err := trace.Fit(device, history, trace.Options{})
	require.NoError(t, err)
	assert.LessOrEqual(t, result.PeakReservedBytes, limit)
	_, err = trace.ReplayOn(testDevice, limit, history, trace.Options{})
	require.NoError(t, err)
	_, err = trace.ReplayOn(testDevice, limit-device.PageBytes, history, trace.Options{})
	require.ErrorIs(t, err, core.ErrOutOfMemory)
}

func TestFitFailsWhenTheDeviceIsTooSmall(t *testing.T) {
	device, err := openPool(t, 0).Info()
	require.NoError(t, err)
	history := read(t, fmt.Sprintf("%salloc,1,%d,0\n", head, 2*device.TotalBytes))
	_, _, err = trace.Fit(device, history, trace.Options{Verify: true})
	require.ErrorIs(t, err, core.ErrOutOfMemory)
}
