package host

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

func open(t *testing.T, ordinal int) (driver.Device, drivertest.User) {
	d, err := Open(ordinal)
	require.NoError(t, err)
	return d, nil
}

func openFirst(t *testing.T) *device {
	d, _ := open(t, 0)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d.(*device)
}

func TestSuite(t *testing.T) { drivertest.Run(t, open) }

func TestSuiteWithoutVirtualMemory(t *testing.T) {
	t.Setenv("GPUPOOL_VIRTUAL_MEMORY", "0")
	require.False(t, openFirst(t).Info().VirtualMemory)
	drivertest.Run(t, open)
}

func TestSuiteWithoutContextEvents(t *testing.T) {
	t.Setenv("GPUPOOL_CUDA_VERSION", "12.4")
	require.False(t, openFirst(t).Info().ContextEvents)
	drivertest.Run(t, open)
}

func TestBadVersionSetting(t *testing.T) {
	for _, setting := range []string{"12", "12020", "12.2.1", "-1.0", "12.100"} {
		t.Setenv("GPUPOOL_CUDA_VERSION", setting)
		_, err := Open(0)
		require.ErrorContains(t, err, "GPUPOOL_CUDA_VERSION must be", setting)
	}
}

func TestAllocations(t *testing.T) { drivertest.RunAllocations(t, open) }

func TestUnknownOrdinal(t *testing.T) {
	for _, ordinal := range []int{-1, Devices} {
		_, err := Open(ordinal)
		require.ErrorContains(t, err, "there is no host device")
	}
}

func TestUnmappedAddressIsAStickyFault(t *testing.T) {
	d := openFirst(t)
	addr, err := d.Reserve(granularity, 0)
	require.NoError(t, err)
	page, err := d.CreatePage(granularity)
	require.NoError(t, err)
	require.NoError(t, d.Map(addr, granularity, page))
	require.NoError(t, d.Unmap(addr, granularity))

	resume := drivertest.Stall(t, d, driver.Legacy)
	require.NoError(t, d.Fill(addr, 1, 1, 16, driver.Legacy))
	require.NoError(t, d.Enqueue(driver.Legacy, func() { t.Error("a host function ran after the fault") }))
	resume()
	require.ErrorContains(t, d.SynchronizeStream(driver.Legacy), "illegal address")
	require.ErrorContains(t, d.Fault(), "illegal address")
	require.NoError(t, d.ReleasePage(page))
	require.NoError(t, d.Unreserve(addr, granularity))
}

func TestOnlyTouchedPagesCostMemory(t *testing.T) {
	d := openFirst(t)
	residentBytes := func() int64 {
		var file unix.Stat_t
		require.NoError(t, unix.Fstat(d.fd, &file))
		return file.Blocks * 512
	}
	var pages []driver.Page
	for {
		page, err := d.CreatePage(granularity)
		if err != nil {
			require.ErrorIs(t, err, driver.ErrOutOfMemory)
			break
		}
		pages = append(pages, page)
	}
	require.Len(t, pages, int(d.Info().TotalBytes/granularity))
	require.Zero(t, residentBytes())

	addr, err := d.Reserve(granularity, 0)
	require.NoError(t, err)
	require.NoError(t, d.Map(addr, granularity, pages[0]))
	view(addr, 1)[0] = 42
	for _, page := range pages {
		require.NoError(t, d.ReleasePage(page))
	}
	require.EqualValues(t, 42, view(addr, 1)[0], "a released page lasts while it is mapped")
	require.Positive(t, residentBytes())
	require.NoError(t, d.Unmap(addr, granularity))
	require.Zero(t, residentBytes())
	require.NoError(t, d.Unreserve(addr, granularity))
}

func TestStreamsLeaveNothingBehind(t *testing.T) {
	d := openFirst(t)
	goroutines, slots := runtime.NumGoroutine(), len(streams.all())
	for range 100_000 {
		s, err := d.CreateStream()
		require.NoError(t, err)
		require.NoError(t, d.Enqueue(s, func() {}))
		require.NoError(t, d.SynchronizeStream(s))
		require.NoError(t, d.DestroyStream(s))
	}
	require.Less(t, len(streams.all()), slots+10)
	require.Less(t, runtime.NumGoroutine(), goroutines+10)
}

func TestRecordOnAnIdleStreamPassesAtOnce(t *testing.T) {
	d := openFirst(t)
	e, err := d.CreateEvent()
	require.NoError(t, err)
	require.NoError(t, d.Record(e, driver.Legacy))
	passed, err := d.Passed(e)
	require.NoError(t, err)
	require.True(t, passed)
	require.NoError(t, d.DestroyEvent(e))
}
