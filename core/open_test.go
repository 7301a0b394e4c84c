package core_test

import (
	"errors"
	"testing"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
)

func (r *rig) describe(device string, options core.PoolOptions) core.DeviceInfo {
	r.t.Helper()
	p := must(core.Open(device, options))(r)
	defer func() { r.NoError(p.Close()) }()
	return must(p.Info())(r)
}

func TestPoolSaysWhereItIs(t *testing.T) {
	r := newRig(t)
	info := r.describe("host:1", core.PoolOptions{Limit: 64 * mib})
	r.Equal([]any{"host:1", "host", 1, 64 * mib}, []any{info.Device, info.Driver, info.Ordinal, info.Limit})
	r.Positive(info.PageBytes)
	r.LessOrEqual(info.FreeBytes, info.TotalBytes)
}

func TestAutoIsTheHostOnlyWithoutAGPU(t *testing.T) {
	r, want := newRig(t), "cuda:0"
	if _, err := cuda.Count(); errors.Is(err, driver.ErrNoDevice) {
		want = "host:0"
		r.refused(errOf(core.Open("cuda", core.PoolOptions{})), core.ErrDevice, "no device")
	}
	r.Equal(want, r.describe("auto", core.PoolOptions{}).Device)
	r.Equal(want, r.describe("", core.PoolOptions{}).Device)
	devices := must(core.Devices())(r)
	r.Equal(want, devices[0].Device)
	r.Equal("host:0", devices[len(devices)-1].Device)
}

func TestBadDevicesAndOptionsAreRefused(t *testing.T) {
	r := newRig(t)
	for _, device := range []string{"gpu", "CUDA", "cuda:", "cuda:x", "cuda:-1", "host:0:0", "auto:0", " host"} {
		r.refused(errOf(core.Open(device, core.PoolOptions{})), core.ErrInvalidArgument, "unknown device", device)
		r.refused(errOf(core.DefaultPool(device)), core.ErrInvalidArgument, "unknown device")
	}
	r.refused(errOf(core.Open("host:9", core.PoolOptions{})), core.ErrDevice, "no host device 9")
	for options, cause := range map[core.PoolOptions]string{
		{Limit: -1}:                        "the limit must be at least",
		{Limit: kib}:                       "the limit must be at least",
		{StagingLimit: -1}:                 "the staging limit must be at least",
		{StagingLimit: kib}:                "the staging limit must be at least",
		{CurrentContext: true}:             "no CUDA context",
		{Context: 1, CurrentContext: true}: "not both",
	} {
		r.refused(errOf(core.Open("host", options)), core.ErrInvalidArgument, cause)
	}
	device := &spy{Device: r.openDevice(0)}
	r.Error(errOf(core.OpenDriver(device, core.PoolOptions{Limit: -1})))
	r.True(device.closed.Load())
}

// rapidsai/rmm#501
func TestLibrariesShareTheDefaultPool(t *testing.T) {
	r := newRig(t)
	shared := must(core.DefaultPool("host"))(r)
	r.Equal(shared, must(core.DefaultPool("host:0"))(r))
	r.NotEqual(shared, must(core.DefaultPool("host:1"))(r))
	auto := must(core.DefaultPool("auto"))(r)
	r.Equal(auto, must(core.DefaultPool(must(auto.Info())(r).Device))(r))

	ptr := must(shared.AllocRaw(kib, 0))(r)
	r.NoError(shared.Close())
	core.Discard(core.Handle(shared))
	r.NoError(errors.Join(shared.FreeRaw(ptr, 0), shared.Trim()))
	r.Zero(must(shared.Stats())(r).ReservedBytes)
}
