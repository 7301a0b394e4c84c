package core_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core"
)

func TestTransfersOfEverySizeKeepTheirBytes(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	for _, size := range []int{0, 1, 255, 64 * kib, 128*kib + 1, mib - 1, mib, 5*mib + 3, 40*mib + 77} {
		b, data := r.alloc(size, s), noise(size, size)
		r.NoError(b.Upload(data, s, 0))
		r.sameBytes(data, r.download(b))
		r.NoError(b.Close())
	}
}

func TestUploadReturnsTheCallersMemoryAtOnce(t *testing.T) {
	for _, size := range []int{kib, 8 * mib} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			r := newRig(t)
			s := r.stream()
			first, second := r.alloc(size, s), r.alloc(size, s)
			resume := r.stall(s)
			data := noise(size, 1)
			r.NoError(first.Upload(data, s, 0))
			copy(data, noise(size, 2))
			r.NoError(second.Upload(data, s, 0))
			clear(data)
			resume()
			r.sameBytes(noise(size, 1), r.download(first))
			r.sameBytes(noise(size, 2), r.download(second))
		})
	}
}

func TestUploadIsAWrite(t *testing.T) {
	r := newRig(t)
	slow, s, reader := r.stream(), r.stream(), r.stream()
	b := r.filled(kib, 1, s)
	resume := r.stall(slow)
	sawOld := r.read(b, slow)
	r.NoError(b.Upload(slices.Repeat([]byte{2}, kib), s, 0))
	sawNew := r.read(b, reader)
	r.isHeld(s)
	r.isHeld(reader)
	resume()
	sawOld(1)
	sawNew(2)
}

func TestDownloadIsNotHeldUpByAnother(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	late, ready := r.filled(kib, 1, s), r.filled(kib, 2, s)
	resume := r.stall(s)
	r.fill(late, 3, s)
	out := make([]byte, kib)
	r.blocksUntil(func() {
		r.holds(ready, 2)
		resume()
	}, func() error { return late.Download(out, 0) })
	r.sameBytes(slices.Repeat([]byte{3}, kib), out)
}

func TestTransfersLargerThanTheStagingLimit(t *testing.T) {
	const limit, size = 256 * kib, 6*mib + 5
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: limit})
	s := r.stream()
	b, data := r.alloc(size, s), noise(size, 1)
	r.blocksUntil(r.stall(s), func() error { return b.Upload(data, s, 0) })
	r.sameBytes(data, r.download(b))
	r.LessOrEqual(r.stats().PeakPinnedBytes, 2*mib)
}

func TestTransfersOnManyThreads(t *testing.T) {
	r := openRig(t, testDriver, core.PoolOptions{StagingLimit: 2 * mib})
	var threads errgroup.Group
	for i := range 4 {
		size := 300*kib<<i + i
		s := r.stream()
		b := r.alloc(size, s)
		threads.Go(func() error {
			for round := range 4 {
				data, out := noise(size, 4*round+i), make([]byte, size)
				if err := errors.Join(b.Upload(data, s, 0), b.Download(out, 0)); err != nil {
					return err
				}
				if string(data) != string(out) {
					return fmt.Errorf("thread %d got other bytes back in round %d", i, round)
				}
			}
			return nil
		})
	}
	r.NoError(threads.Wait())
}

func TestRangesCountInElements(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	x, y := must(core.Alloc[int32](r.pool, 8, s))(r), must(core.Alloc[int32](r.pool, 8, s))(r)
	r.NoError(x.Fill(-1, s))
	r.NoError(x.UploadAt([]int32{10, 20, 30}, s, 2))
	r.NoError(x.FillRange([]byte{5, 0, 0, 0}, s, 6, 1))
	r.Equal([]int32{-1, -1, 10, 20, 30, -1, 5, -1}, must(x.Download())(r))

	r.NoError(y.CopyFrom(x.Buffer, s))
	r.NoError(y.CopyRange(x.Buffer, s, 0, 3, 2))
	r.NoError(y.CopyRange(y.Buffer, s, 7, 2, 1))
	r.Equal([]int32{20, 30, 10, 20, 30, -1, 5, 10}, must(y.Download())(r))
	tail := make([]int32, 3)
	r.NoError(y.DownloadTo(tail, 5))
	r.Equal([]int32{-1, 5, 10}, tail)
}

func TestFillRepeatsPatternsOfAnyWidth(t *testing.T) {
	const count = 1000
	r := newRig(t)
	s := r.stream()
	for _, width := range []int{1, 2, 3, 4, 6, 8, 12, 16} {
		b, pattern := must(r.pool.Alloc(count, width, s, core.BufferOptions{}))(r), noise(width, width)
		r.fill(b, 0, s)
		r.NoError(b.FillRange(pattern, s, 1, count-2))
		edge := make([]byte, width)
		r.sameBytes(slices.Concat(edge, slices.Repeat(pattern, count-2), edge), r.download(b))
	}
}

func TestCopyReadsItsSourceAndWritesItsDestination(t *testing.T) {
	r := newRig(t)
	slow, copier, other := r.stream(), r.stream(), r.stream()
	source, destination := r.filled(kib, 1, slow), r.filled(kib, 0, slow)
	resume := r.stall(slow)
	r.read(source, slow)
	r.NoError(destination.CopyFrom(source, copier))
	r.isFree(copier)

	sawOld := r.read(destination, slow)
	r.fill(source, 2, slow)
	r.NoError(destination.CopyFrom(source, copier))
	r.isHeld(copier)
	r.fill(source, 3, other)
	r.isHeld(other)
	resume()
	sawOld(1)
	r.holds(destination, 2)
	r.holds(source, 3)
}

func TestBadTransfersChangeNothing(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b, short := must(r.pool.Alloc(8, 4, s, core.BufferOptions{}))(r), r.filled(16, 2, s)
	r.fill(b, 1, s)
	for cause, errs := range map[string][]error{
		"do not lie in a buffer of 8": {
			b.Upload(make([]byte, 36), s, 0), b.Upload(make([]byte, 8), s, 7), b.Upload(nil, s, -1),
			b.Download(make([]byte, 36), 0), b.Download(make([]byte, 4), 8),
			b.FillRange([]byte{0}, s, 4, 5), b.FillRange([]byte{0}, s, 0, -1),
			b.CopyRange(b, s, 0, 7, 2), b.CopyRange(b, s, 7, 0, 2),
		},
		"not a whole number of 4-byte elements": {b.Upload(make([]byte, 5), s, 0), b.Download(make([]byte, 3), 0)},
		"does not make up a 4-byte element":     {b.Fill(nil, s), b.Fill(make([]byte, 3), s), b.Fill(make([]byte, 8), s)},
		"cannot copy":                           {b.CopyFrom(short, s), b.CopyRange(short, s, 0, 0, 2)},
		"overlap":                               {b.CopyFrom(b, s), b.CopyRange(b, s, 0, 1, 2)},
	} {
		for _, err := range errs {
			r.refused(err, core.ErrInvalidArgument, cause)
		}
	}
	r.NoError(b.Synchronize())
	r.NoError(short.Synchronize())
	r.holds(b, 1)
}
