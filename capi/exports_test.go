package main

import (
	"runtime/debug"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
)

func TestSuccessMakesNoHeapAllocation(t *testing.T) {
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("under the race detector, sync.Pool drops objects on purpose")
	}
	pool, err := core.Open("host", core.PoolOptions{})
	require.NoError(t, err)
	defer pool.Close()
	stream, err := pool.NewStream()
	require.NoError(t, err)

	p, s := uint64(pool), uint64(stream)
	out, info := new([2]uint64), &[64]uintptr{64 * 8}
	options := &cBufferOptions{}
	*(*uintptr)(unsafe.Pointer(options)) = unsafe.Sizeof(*options)
	var failed int32
	allocations := testing.AllocsPerRun(1000, func() {
		failed |= go_pool_alloc_raw(p, 4096, s, unsafe.Pointer(&out[0]))
		failed |= go_pool_free_raw(p, out[0], s)
		failed |= go_pool_alloc(p, 16, 4, s, unsafe.Pointer(options), unsafe.Pointer(&out[1]))
		failed |= go_buffer_get_info(out[1], unsafe.Pointer(info))
		failed |= go_buffer_close(out[1])
	})
	require.Zero(t, failed)
	require.Zero(t, allocations)
}
