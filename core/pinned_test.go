package core_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core"
)

func TestPinnedMemoryFollowsOneGrowingBuffer(t *testing.T) {
	r := newRig(t)
	for size := mib; size <= 120*mib; size += 7 * mib {
		r.NoError(r.allocPinned(size).Close())
		r.LessOrEqual(r.stats().PeakPinnedBytes, size+size/10+64*mib)
	}
	r.NoError(r.pool.Trim())
	r.Zero(r.stats().PinnedBytes)
}

// The driver would wait for the stalled stream to take a region back, and hold up all launches meanwhile.
func TestGrowingPinnedBufferWaitsForNoStream(t *testing.T) {
	r := newRig(t)
	r.stall(r.stream())
	for size := mib; size <= 64*mib; size += 3 * mib {
		before := r.stats().PinnedBytes
		r.NoError(r.allocPinned(size).Close())
		r.GreaterOrEqual(r.stats().PinnedBytes, before)
	}
	r.Less(r.stats().PinnedBytes, 4*64*mib)
}

func TestPinnedLimitCoversBuffersAndStaging(t *testing.T) {
	const limit = 24 * mib
	r := openRig(t, testDriver, core.PoolOptions{PinnedLimit: limit})
	s := r.stream()
	r.Equal(limit, must(r.pool.Info())(r).PinnedLimit)
	r.send(8*mib, 1, s)(1)
	r.NoError(r.allocPinned(10 * mib).Close())

	options := core.BufferOptions{Memory: core.MemoryPinned, Label: "batch"}
	all := must(r.pool.Alloc(limit, 1, 0, options))(r)
	r.refused(errOf(r.pool.Alloc(1, 1, 0, pinned)), core.ErrOutOfMemory, "out of pinned memory", "pinned limit 24 MiB", `"batch"`)
	r.refused(errOf(r.stage(s).Alloc(1, 0)), core.ErrOutOfMemory, "pinned limit 24 MiB")
	data, b := noise(3*mib, 1), r.alloc(3*mib, s)
	r.NoError(b.Upload(data, s, 0))
	r.sameBytes(data, r.download(b))

	handler := must(r.pool.OnPressure(func(int) { r.NoError(all.Close()) }))(r)
	r.allocPinned(mib)
	r.NoError(handler.Close())
	r.Equal(limit, r.stats().PeakPinnedBytes)
}

func TestPinnedLimitIsChecked(t *testing.T) {
	r := newRig(t)
	for _, limit := range []int{-1, 1} {
		r.refused(errOf(core.Open(testDriver, core.PoolOptions{PinnedLimit: limit})), core.ErrInvalidArgument, "pinned limit must be at least")
	}
}

func TestStagingLimitBoundsWhatIsPinned(t *testing.T) {
	const limit = 32 * mib
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: limit})
	s := r.stream()
	for size := 5 * mib; size <= limit; size += 3 * mib {
		r.send(size, 1, s)(1)
	}
	data, b := noise(4*limit, 1), r.alloc(4*limit, s)
	r.NoError(b.Upload(data, s, 0))
	r.sameBytes(data, r.download(b))
	r.LessOrEqual(r.stats().PeakPinnedBytes, limit)
}

func TestThousandsOfSmallOpenTransactionsHoldLittle(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	for range 5000 {
		r.put(r.stage(s), 64, 1)
	}
	r.Less(r.stats().PinnedBytes, 32*mib)
}

func TestStalledStreamThatFillsStagingHoldsUpNoOtherTransfer(t *testing.T) {
	const limit = 16 * mib
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: limit})
	stalled, idle := r.stream(), r.stream()
	large, small, data := r.alloc(limit, stalled), r.filled(5*mib, 1, idle), noise(5*mib, 1)
	resume := r.stall(stalled)
	for offset := 0; offset < limit; offset += mib {
		r.NoError(large.Upload(data[:mib], stalled, offset))
	}
	r.holds(small, 1)
	r.NoError(small.Upload(data, idle, 0))
	r.sameBytes(data, r.download(small))
	r.Equal(limit, r.stats().PeakPinnedBytes)
	resume()
	r.NoError(errors.Join(large.Synchronize(), small.Close()))
	r.sameBytes(data[:mib], r.download(large)[limit-mib:])
}

func TestThreadsTakeTurnsUnderAPinnedLimit(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{PinnedLimit: 8 * mib})
	var threads errgroup.Group
	for range 2 {
		s := r.stream()
		threads.Go(func() error {
			for range 300 {
				b, err := r.pool.Alloc(4*mib, 1, 0, pinned)
				if err = errors.Join(err, b.FillRange([]byte{1}, s, 0, 256*kib), b.Close()); err != nil {
					return err
				}
			}
			return nil
		})
	}
	r.NoError(threads.Wait())
}

func TestPinnedRequestThatCannotFitFailsBesideStagingTraffic(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{PinnedLimit: 24 * mib})
	s := r.stream()
	r.put(r.stage(s), 16*mib, 1)
	b, data := r.alloc(200*kib, s), make([]byte, 200*kib)
	var failed atomic.Bool
	var traffic errgroup.Group
	traffic.Go(func() (err error) {
		for deadline := time.Now().Add(patience); err == nil && !failed.Load(); err = b.Upload(data, s, 0) {
			if time.Now().After(deadline) {
				return errors.New("the request goes on for as long as the traffic does")
			}
		}
		return err
	})
	r.refused(errOf(r.pool.Alloc(12*mib, 1, 0, pinned)), core.ErrOutOfMemory)
	failed.Store(true)
	r.NoError(traffic.Wait())
}

func TestGivingPinnedMemoryBackBreaksNoUnseenCapture(t *testing.T) {
	r := newCUDALikeRig(t)
	r.NoError(r.allocPinned(60 * mib).Close())
	unseen := must(r.user.CreateStream())(r)
	r.NoError(r.user.BeginCapture(unseen))
	r.NoError(r.allocPinned(61 * mib).Close())
	graph := must(r.user.EndCapture(unseen))(r)
	r.NoError(errors.Join(graph.Destroy(), r.user.DestroyStream(unseen)))
	r.Equal(61*mib, r.stats().PinnedBytes)
}

func TestTransactionFitsAmongScatteredOpenOnes(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: 16 * mib})
	s := r.stream()
	open := make([]core.Transaction, 60)
	for i := range open {
		open[i] = r.stage(s)
		r.put(open[i], 256*kib, 1)
	}
	for i, tx := range open {
		if i%4 != 0 {
			r.NoError(tx.End())
		}
	}
	r.send(4*mib, 2, s)(2)
}

func TestLargeTransactionDoesNotWaitForAnUnrelatedStreamToUnpin(t *testing.T) {
	const limit = 32 * mib
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: limit})
	s, b := r.stream(), r.alloc(mib, 0)
	resume := r.stall(s)
	for range limit / mib {
		r.NoError(b.Upload(make([]byte, mib), s, 0))
	}
	resume()
	r.NoError(s.Synchronize())

	resume = r.stall(r.stream())
	r.send(20*mib, 1, s)(1)
	r.Equal(limit+20*mib, r.stats().PinnedBytes)
	resume()
	r.drain()
	r.send(30*mib, 2, s)(2)
	r.LessOrEqual(r.stats().PinnedBytes, limit)
}
