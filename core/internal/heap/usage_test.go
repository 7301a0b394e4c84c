package heap_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver/sim"
	"github.com/gpupool/gpupool/core/internal/heap"
)

// A request that waits for memory watches Lent, so it must move with each free, and only then.
func TestLentFollowsBlocksAndNotWhereFreeMemoryLies(t *testing.T) {
	const mib = 1 << 20
	device, err := sim.New(sim.Config{Granularity: 2 * mib, CapacityBytes: 64 * mib, PinnedBytes: 64 * mib}).Open(0)
	require.NoError(t, err)
	h, pinned := heap.New(device, device.Info(), 64*mib), heap.NewPinned(device)
	cache := h.NewCache(nil, false)

	for _, size := range []uint64{1024, 8 * mib} {
		atOnce, err := cache.Alloc(size, 512)
		require.NoError(t, err)
		throughLimbo, err := cache.Alloc(size, 512)
		require.NoError(t, err)
		require.Equal(t, 2*size, h.Lent())
		h.Free(atOnce, nil)
		require.Equal(t, size, h.Lent())
		h.FreeAfter(throughLimbo, 0, nil)
		require.Zero(t, h.Lent())
		h.Gather()
		require.Zero(t, h.Lent())

		b, err := pinned.Alloc(size)
		require.NoError(t, err)
		require.Equal(t, size, pinned.Lent())
		pinned.Free(b, nil)
		require.Zero(t, pinned.Lent())
	}
}
