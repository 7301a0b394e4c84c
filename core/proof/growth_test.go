package proof

import (
	"errors"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A footprint is what a process holds on the host.
type footprint struct{ heapBytes, events, streams, goroutines int }

func (c *crowd) footprint() footprint {
	c.machine.Drain()
	runtime.GC()
	runtime.GC() // the second empties sync.Pools
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	live := c.machine.Live()
	return footprint{int(memory.HeapAlloc), live.Events, live.Streams, runtime.NumGoroutine()}
}

// requireFlat calls step so many times. After the first tenth, the footprint may only wobble.
func (c *crowd) requireFlat(t *testing.T, steps int, step func(i int) error) {
	t.Helper()
	var warm footprint
	for i := range steps {
		if err := step(i); err != nil {
			t.Fatalf("step %d: %v", i, err)
		}
		if i == steps/10 {
			warm = c.footprint()
		}
	}
	last := c.footprint()
	t.Logf("from %+v to %+v", warm, last)
	require.LessOrEqual(t, last.heapBytes, warm.heapBytes+1<<20)
	require.LessOrEqual(t, last.events, warm.events+1024)
	require.LessOrEqual(t, last.streams, warm.streams)
	require.LessOrEqual(t, last.goroutines, warm.goroutines+1)
	require.NoError(t, c.pool.Check())
	c.finish(t)
}

// The host never waits here, so only the pool's own polls can let it forget anything.
func TestLoadKeepsAFlatFootprint(t *testing.T) {
	const callsPerStep = 20
	c := simulatedCrowd(t, sim.Config{Seed: 1})
	foreign, err := c.user.CreateStream()
	require.NoError(t, err)
	streams := make([]core.Stream, 3)
	streams[0], err = c.pool.WrapStream(uintptr(foreign), false)
	for i := 1; i < len(streams) && err == nil; i++ {
		streams[i], err = c.pool.NewStream()
	}
	require.NoError(t, err)
	scope, err := c.pool.Scope(streams[1])
	require.NoError(t, err)
	lifelong, err := c.pool.AllocRaw(1, streams[1])
	require.NoError(t, err)

	data := make([]byte, 64)
	c.requireFlat(t, setting(t, "GPUPOOL_PROOF_CALLS", 200_000)/callsPerStep, func(i int) error {
		s, other, words := streams[i%3], streams[i/3%3], 16+i*7919%4096
		ptr, allocErr := c.pool.AllocRaw(words*wordBytes<<(i%7), s)
		temporary, scopeErr := scope.Alloc(words, wordBytes, core.BufferOptions{})
		member, arenaErr := c.arena.Alloc(words, wordBytes, core.AccessReadWrite)
		tx, stageErr := c.pool.Stage(s, core.StageOptions{})
		fence, fenceErr := s.Fence()
		read, readErr := c.shared[0].Read(other) // of a buffer that is never written again
		write, writeErr := member.Write(s)
		return errors.Join(allocErr, scopeErr, arenaErr, stageErr, fenceErr, readErr, writeErr,
			read.Release(), write.Release(), member.Close(),
			temporary.Upload(data, other, 0), temporary.Close(),
			errorOf(tx.Put(data, 0)), tx.Flush(), tx.End(),
			other.Wait(fence), fence.Close(),
			c.pool.RecordUse(lifelong, other), c.pool.RecordUse(ptr, other), c.pool.FreeRaw(ptr, s))
	})
}

func TestLoadOfShortLivedStreams(t *testing.T) {
	c := simulatedCrowd(t, sim.Config{Seed: 1})
	lifelong, err := c.pool.AllocRaw(1, 0)
	require.NoError(t, err)
	use := func(s core.Stream, err error) error {
		ptr, allocErr := c.pool.AllocRaw(4096, s)
		read, readErr := c.shared[0].Read(s)
		return errors.Join(err, allocErr, readErr, read.Release(), c.shared[1].Upload(make([]byte, 4), s, 0),
			c.pool.RecordUse(lifelong, s), c.pool.FreeRaw(ptr, s), s.Close())
	}
	c.requireFlat(t, setting(t, "GPUPOOL_PROOF_STREAMS", 3000), func(i int) error {
		if i%3 == 0 {
			return use(c.pool.NewStream())
		}
		raw, err := c.user.CreateStream()
		return errors.Join(err, use(c.pool.WrapStream(uintptr(raw), i%3 == 1)), c.user.DestroyStream(raw))
	})
}
