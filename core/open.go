package core

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"sync"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/cuda"
	"github.com/gpupool/gpupool/core/driver/host"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/heap"
	"github.com/gpupool/gpupool/core/internal/record"
)

// PoolOptions are the settings of a new pool.
type PoolOptions struct {
	// Limit is the most device memory, in bytes, that the pool may hold. The default is no limit.
	Limit int
	// StagingLimit is the most pinned memory, in bytes, that staging may use. The default is 256 MiB.
	StagingLimit int
	// Context is a CUcontext to use in place of the device's primary one. It must outlive the pool.
	Context uintptr
	// CurrentContext uses the context that is current on the calling thread in place of the primary one.
	CurrentContext bool
	// PinnedLimit is the most pinned memory, in bytes, that the pool may hold, staging's included. The
	// default is no limit.
	PinnedLimit int
}

// DeviceInfo describes a device, and a pool's settings on it.
type DeviceInfo struct {
	// Device is the name that opens this device, such as "cuda:0".
	Device string
	// Driver is "cuda" or "host".
	Driver string
	// Name is the product's name.
	Name string
	// Ordinal is the device's number under its driver.
	Ordinal int
	// TotalBytes is the size of the device's memory.
	TotalBytes int
	// FreeBytes is the memory that no process holds.
	FreeBytes int
	// PageBytes is the smallest step in which the pool takes memory.
	PageBytes int
	// Limit is the pool's limit in bytes, or zero if it has none.
	Limit int
	// PinnedLimit is the pool's limit on pinned memory in bytes, or zero if it has none.
	PinnedLimit int
	// VirtualMemory says whether the device can remap memory. If not, the pool moves no pages.
	VirtualMemory bool
}

// Open returns a new pool, which holds no memory until it is used.
//
// The device is "cuda", "cuda:N", "host", "host:N" or "auto". "auto" is the first CUDA device, or
// the host if no CUDA driver is installed or it reports no device.
//
//gpupool:optional device
func Open(device string, options PoolOptions) (Pool, error) {
	opened, err := openDevice(device, options)
	if err != nil {
		return 0, classify(err)
	}
	return OpenDriver(opened, options)
}

// OpenDriver returns a new pool on a device that is already open. It closes the device when the
// pool closes, or at once on failure.
//
//gpupool:go-only
func OpenDriver(device driver.Device, options PoolOptions) (Pool, error) {
	info := device.Info()
	limit, err := checkLimit(options.Limit, info)
	err = cmp.Or(err, checkPinnedLimit("staging", options.StagingLimit), checkPinnedLimit("pinned", options.PinnedLimit))
	var recording *record.Writer
	if err == nil {
		recording, err = recordingFromEnvironment()
	}
	if err != nil {
		_ = device.Close()
		return 0, err
	}
	p := &pool{
		device: device, info: info,
		timelines:   fence.NewRegistry(device),
		byKey:       map[laneKey]*lane{},
		pinnedLimit: options.PinnedLimit,
	}
	p.openHeaps(limit, uint64(cmp.Or(options.PinnedLimit, heap.NoLimit)))
	p.limit.Store(int64(options.Limit))
	p.recording.Store(recording)
	p.staging.init(p, options.StagingLimit)
	p.streamless = p.newLane(laneKey{}, nil)
	if p.handle, err = pools.put(p); err != nil {
		_ = device.Close()
	}
	return p.handle, err
}

func checkLimit(limit int, info driver.Info) (uint64, error) {
	if limit == 0 {
		return heap.NoLimit, nil
	}
	if limit < int(info.Granularity) {
		return 0, fail(ErrInvalidArgument, "the limit must be at least %d bytes, the device's smallest page, not %d",
			info.Granularity, limit)
	}
	return uint64(limit), nil
}

func checkPinnedLimit(name string, limit int) error {
	if limit != 0 && limit < minChunk {
		return fail(ErrInvalidArgument, "the %s limit must be at least %d bytes, not %d", name, minChunk, limit)
	}
	return nil
}

func parseDevice(device string) (name string, ordinal int, numbered bool, err error) {
	name, number, numbered := strings.Cut(device, ":")
	if device == "" || device == "auto" {
		return "auto", 0, false, nil
	}
	if numbered {
		ordinal, err = strconv.Atoi(number)
	}
	if name != "cuda" && name != "host" || err != nil || ordinal < 0 {
		err = fail(ErrInvalidArgument, `unknown device %q: use "auto", "cuda", "cuda:N", "host" or "host:N"`, device)
	}
	return name, ordinal, numbered, err
}

func openDevice(device string, options PoolOptions) (driver.Device, error) {
	name, ordinal, numbered, err := parseDevice(device)
	switch {
	case err != nil:
		return nil, err
	case options.Context != 0 && options.CurrentContext:
		return nil, fail(ErrInvalidArgument, "give a context or ask for the current one, not both")
	case options.Context != 0 || options.CurrentContext:
		if name == "host" {
			return nil, fail(ErrInvalidArgument, "a host pool has no CUDA context")
		}
		opened, err := cuda.OpenContext(options.Context)
		if err == nil && numbered && opened.Info().Ordinal != ordinal {
			err = fail(ErrInvalidArgument, "the context is on %s, not %s", deviceName(opened.Info()), device)
			_ = opened.Close()
		}
		return opened, err
	case name == "host":
		return host.Open(ordinal)
	}
	opened, err := cuda.Open(ordinal)
	if name == "auto" && errors.Is(err, driver.ErrNoDevice) {
		return host.Open(0)
	}
	return opened, err
}

func deviceName(info driver.Info) string { return fmt.Sprintf("%s:%d", info.Driver, info.Ordinal) }

var defaultPools struct {
	sync.Mutex
	byName map[string]Pool // under every name that was asked for, and the device's own
}

// DefaultPool returns the pool that the whole process shares on a device, named as for [Open].
// It lasts until [CloseDefaultPool]: closing its handle does nothing. GPUPOOL_LIMIT and
// GPUPOOL_PINNED_LIMIT, such as 8GiB, set its limits.
//
//gpupool:optional device
//gpupool:borrowed
func DefaultPool(device string) (Pool, error) {
	defaultPools.Lock()
	defer defaultPools.Unlock()
	if known := defaultPools.byName[device]; known != 0 {
		return known, nil
	}
	limit, err := sizeFromEnvironment("GPUPOOL_LIMIT")
	if err != nil {
		return 0, err
	}
	pinnedLimit, err := sizeFromEnvironment("GPUPOOL_PINNED_LIMIT")
	if err != nil {
		return 0, err
	}
	if err := checkPinnedLimit("pinned", pinnedLimit); err != nil {
		return 0, fail(ErrInvalidArgument, "GPUPOOL_PINNED_LIMIT: %v", err)
	}
	opened, err := openDevice(device, PoolOptions{})
	if err != nil {
		return 0, classify(err)
	}
	if _, err := checkLimit(limit, opened.Info()); err != nil {
		_ = opened.Close()
		return 0, fail(ErrInvalidArgument, "GPUPOOL_LIMIT: %v", err)
	}
	name := deviceName(opened.Info())
	shared := defaultPools.byName[name]
	if shared != 0 {
		_ = opened.Close() // only a count on the context, which the shared pool still holds
	} else if shared, err = OpenDriver(opened, PoolOptions{Limit: limit, PinnedLimit: pinnedLimit}); err != nil {
		return 0, err
	}
	p, _ := pools.get(shared)
	p.shared.Store(true)
	if defaultPools.byName == nil {
		defaultPools.byName = map[string]Pool{}
	}
	defaultPools.byName[device], defaultPools.byName[name] = shared, shared
	return shared, nil
}

// CloseDefaultPool closes the shared pool of a device, named as [DeviceInfo] names it, if there is
// one. Call it before resetting the device: a reset frees every other allocator's memory, but not
// a pool's. Graphs that use its memory must not be launched again. The next [DefaultPool] opens a new one.
//
//gpupool:blocking
func CloseDefaultPool(device string) error {
	if _, _, numbered, err := parseDevice(device); err != nil || !numbered {
		return fail(ErrInvalidArgument, `unknown device %q: use "cuda:N" or "host:N"`, device)
	}
	defaultPools.Lock()
	shared := defaultPools.byName[device]
	maps.DeleteFunc(defaultPools.byName, func(_ string, p Pool) bool { return p == shared })
	defaultPools.Unlock()
	if p, err := pools.get(shared); err == nil {
		p.shared.Store(false)
	}
	state, err := shared.shut()
	if state == nil {
		return err
	}
	err = cmp.Or(state.endGraphs(), err)
	drainDiscards()
	return cmp.Or(state.finish(), err)
}

// Devices describes every CUDA device, and then the host.
//
//gpupool:go-only
func Devices() ([]DeviceInfo, error) {
	count, err := cuda.Count()
	if err != nil && !errors.Is(err, driver.ErrNoDevice) {
		return nil, classify(err)
	}
	infos := make([]DeviceInfo, count+1)
	for i := range infos {
		name := fmt.Sprintf("cuda:%d", i)
		if i == count {
			name = "host"
		}
		device, err := openDevice(name, PoolOptions{})
		if err != nil {
			return nil, classify(err)
		}
		infos[i], err = describeDevice(device)
		if err = errors.Join(err, device.Close()); err != nil {
			return nil, classify(err)
		}
	}
	return infos, nil
}
