package main

import (
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/cuda/cudatest"
)

// roundTrip sends a value through two streams.
func roundTrip(t *testing.T, pool core.Pool, value int) {
	first, second := must(pool.NewStream()), must(pool.NewStream())
	source, copied := must(core.Alloc[int](pool, 1, first)), must(core.Alloc[int](pool, 1, second))
	check(source.Upload([]int{value}, first))
	runtime.Gosched()
	check(copied.CopyFrom(source.Buffer, second))
	check(source.Close())
	assert.Equal(t, []int{value}, must(copied.Download()))
	check(copied.Close())
	check(first.Close())
	check(second.Close())
}

func TestGoroutinesMayChangeThreads(t *testing.T) {
	pool := must(core.Open(device, core.PoolOptions{}))
	var group sync.WaitGroup
	for worker := range 16 {
		group.Go(func() {
			for round := range 25 {
				roundTrip(t, pool, worker<<8|round)
			}
		})
	}
	group.Wait()
	require.Zero(t, must(pool.Stats()).LiveBytes)
	require.NoError(t, pool.Close())
}

func TestAThreadKeepsItsContext(t *testing.T) {
	if !strings.HasPrefix(device, "cuda") {
		t.Skip("only CUDA has contexts")
	}
	runtime.LockOSThread() // the thread ends with the test
	for _, context := range []uintptr{cudatest.NewContext(t, 0), 0} {
		require.NoError(t, cudatest.SetCurrentContext(context))
		pool := must(core.Open(device, core.PoolOptions{}))
		roundTrip(t, pool, 7)
		require.Equal(t, context, must(cudatest.CurrentContext()))
		require.NoError(t, pool.Close())
		require.Equal(t, context, must(cudatest.CurrentContext()))
	}
}

func TestAPoolClosesWhileCleanupsFreeItsBuffers(t *testing.T) {
	bystander := must(core.Open(device, core.PoolOptions{}))
	for round := range 20 {
		pool := must(core.Open(device, core.PoolOptions{}))
		stream := must(pool.NewStream())
		for range 200 {
			array := must(core.Alloc[int](pool, 64, stream))
			check(array.Fill(round, stream))
			core.CloseWith(new([64]byte), array.Buffer)
		}
		var collector sync.WaitGroup
		collector.Go(func() {
			runtime.GC()
			roundTrip(t, bystander, round) // this empties the queue of discards, and reuses their slots
		})
		require.NoError(t, pool.Close())
		collector.Wait()
	}
	require.Zero(t, must(bystander.Stats()).LiveBytes)
	require.NoError(t, bystander.Close())
}
