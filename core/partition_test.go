package core_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func span(offset, count int) core.Range { return core.Range{Offset: offset, Count: count} }

var halves = []core.Range{span(0, kib), span(kib, kib)}

func (r *rig) split(b core.Buffer, ranges ...core.Range) []core.Buffer {
	r.t.Helper()
	parts := make([]core.Buffer, len(ranges))
	r.NoError(b.Partition(ranges, parts))
	return parts
}

func TestPartsLieWhereTheirRangesSay(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	whole := must(core.Alloc[int32](r.pool, 10, s))(r)
	r.NoError(whole.Upload([]int32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, s))
	base := r.touch(whole.Read(s))
	parts := r.split(whole.Buffer, span(1, 2), span(3, 0), span(5, 5))
	r.refused(errOf(whole.Info()), core.ErrInvalidHandle, "consumed")
	inner := r.split(parts[2], span(2, 3))[0]

	r.Equal([]int32{1, 2}, must(must(core.As[int32](parts[0], nil))(r).Download())(r))
	r.Equal([]int32{7, 8, 9}, must(must(core.As[int32](inner, nil))(r).Download())(r))
	r.Equal(core.BufferInfo{Count: 3, ElementBytes: 4, Bytes: 12, Offset: 7, Pool: r.pool}, must(inner.Info())(r))
	r.Equal(base+28, r.touch(inner.Read(s)))
	r.Zero(r.touch(parts[1].Write(s)))
	r.True(must(inner.SharesAllocation(parts[0]))(r))
	r.False(must(inner.SharesAllocation(r.alloc(1, s)))(r))
}

func TestPartsInheritTheFencesOfTheWhole(t *testing.T) {
	for name, written := range map[string]bool{"write": true, "read": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			slow, reader, writer := r.stream(), r.stream(), r.stream()
			whole := r.filled(2*kib, 1, slow)
			r.stall(slow)
			r.touch(slow.Guard([]core.Use{{Buffer: whole, Write: written}}, make([]core.View, 1)))
			parts := r.split(whole, halves...)
			r.touch(parts[0].Write(writer))
			r.isHeld(writer)
			r.touch(parts[1].Read(reader))
			r.isHeldIf(written, reader)
			r.touch(r.split(parts[1], span(0, 1))[0].Write(reader))
			r.isHeld(reader)
		})
	}
}

func TestPartsAreTrackedApart(t *testing.T) {
	r := newRig(t)
	slow, quick := r.stream(), r.stream()
	parts := r.split(r.filled(2*kib, 1, slow), halves...)
	resume := r.stall(slow)
	r.fill(parts[0], 2, slow)
	g := must(parts[0].Write(slow))(r)
	r.fill(parts[1], 3, quick)
	r.holds(parts[1], 3)
	r.NoError(g.Release())

	saw := r.read(parts[0], quick)
	r.isHeld(quick)
	resume()
	saw(2)
}

func TestMemoryIsFreedAfterTheLastPartAndTheWorkOnAll(t *testing.T) {
	r := newRig(t)
	owner, slow := r.stream(), r.stream()
	parts := r.split(r.filled(2*kib, 1, owner), halves...)
	ptr := r.touch(parts[0].Read(owner))
	resume := r.stall(slow)
	saw := r.read(parts[0], slow)
	r.NoError(parts[0].Close())
	r.fill(parts[1], 2, owner)
	r.Equal(2*kib, r.stats().LiveBytes)
	r.NoError(parts[1].Close())
	r.Zero(r.stats().LiveBytes)

	r.neverHandsOut(ptr, 2*kib, owner)
	resume()
	saw(1)
}

func TestBadPartitionsChangeNothing(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	b := r.filled(10, 1, s)
	for cause, ranges := range map[string][]core.Range{
		"range 1 begins at 3":                   {span(0, 4), span(3, 2)},
		"sorted and disjoint":                   {span(5, 1), span(0, 1)},
		"range 0: 11 elements":                  {span(0, 11)},
		"range 1: -1 elements":                  {span(0, 1), span(2, -1)},
		"range 0: 1 elements from offset -1":    {span(-1, 1)},
		"from offset 11 do not lie in a buffer": {span(11, 0)},
	} {
		r.refused(b.Partition(ranges, make([]core.Buffer, len(ranges))), core.ErrInvalidArgument, cause)
		r.refused(errOf(r.pool.AllocPartitioned(10, 1, ranges, s, core.BufferOptions{})), core.ErrInvalidArgument, cause)
	}
	r.refused(b.Partition([]core.Range{span(0, 1)}, nil), core.ErrInvalidArgument, "room for 0 parts")
	g := must(b.Read(s))(r)
	r.refused(b.Partition(nil, nil), core.ErrConflict, "live guard")
	r.NoError(g.Release())
	r.holds(b, 1)
	r.Equal(10, r.stats().LiveBytes)
}

func TestWholeGuardCoversEveryPart(t *testing.T) {
	r := newRig(t)
	slow, s, reader := r.stream(), r.stream(), r.stream()
	whole := must(r.pool.AllocPartitioned(2*kib, 1, slices.Insert(slices.Clone(halves), 0, span(0, 0)), s, core.BufferOptions{}))(r)
	r.Equal(3, must(whole.Count())(r))
	low, high := must(whole.Part(1))(r), must(whole.Part(2))(r)
	base := r.touch(low.Read(s))
	r.stall(slow)
	r.touch(high.Read(slow))

	g := must(whole.Read(s))(r)
	r.Equal(2*kib, must(g.Bytes())(r))
	r.Equal(base, r.touch(g, nil))
	r.isFree(s)
	g = must(whole.Write(s))(r)
	r.isHeld(s)
	r.refused(errOf(low.Read(s)), core.ErrConflict, "write guard")
	r.Equal(1, during(&r.calls.records, func() { r.NoError(g.Release()) }))
	r.touch(low.Read(reader))
	r.isHeld(reader)

	g = must(high.Write(s))(r)
	r.refused(errOf(whole.Read(s)), core.ErrConflict, "write guard")
	r.touch(low.Write(s))
	r.NoError(g.Release())
}

func TestBlockingWholeGuardWaitsForEveryPart(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	whole := must(r.pool.AllocPartitioned(2*kib, 1, halves, 0, pinned))(r)
	low, high := must(whole.Part(0))(r), must(whole.Part(1))(r)
	r.fill(low, 1, s)
	resume := r.stall(s)
	r.fill(high, 2, s)
	var g core.Guard
	r.blocksUntil(resume, func() (err error) {
		g, err = whole.ReadBlocking()
		return err
	})
	r.sameBytes(slices.Concat(slices.Repeat([]byte{1}, kib), slices.Repeat([]byte{2}, kib)), must(core.HostSlice[byte](g))(r))
	r.NoError(g.Release())

	resume = r.stall(s)
	r.touch(high.Read(s))
	r.touch(whole.ReadBlocking())
	r.blocksUntil(resume, func() error {
		g, err := whole.WriteBlocking()
		return errors.Join(err, g.Release())
	})
}

func TestPartitionedWithGapsHasOnlyParts(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	whole := must(r.pool.AllocPartitioned(3*kib, 1, halves, s, core.BufferOptions{}))(r)
	r.refused(errOf(whole.Read(s)), core.ErrInvalidArgument, "gaps")
	for _, index := range []int{-1, 2} {
		r.refused(errOf(whole.Part(index)), core.ErrInvalidArgument, "no part")
	}
	inner := r.split(must(whole.Part(1))(r), span(0, 1))[0]
	r.NoError(whole.Close())
	r.refused(errOf(inner.Info()), core.ErrInvalidHandle, "closed")
	r.Zero(r.stats().LiveBytes)
}
