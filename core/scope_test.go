package core_test

import (
	"errors"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func (r *rig) temporary(scope core.Scope, bytes int) core.Buffer {
	r.t.Helper()
	return must(scope.Alloc(bytes, 1, core.BufferOptions{}))(r)
}

func TestScopeFreesWhatIsLeftInStreamOrder(t *testing.T) {
	r := newRig(t)
	s, other := r.stream(), r.stream()
	scope := must(r.pool.Scope(s))(r)
	b := r.temporary(scope, kib)
	r.split(r.temporary(scope, 2*kib), halves...)
	must(scope.Alloc(kib, 1, pinned))(r)
	r.fill(b, 1, s)
	ptr := r.touch(b.Read(s))
	resume := r.stall(s)
	saw := r.read(b, s)

	r.NoError(scope.End())
	r.Zero(r.stats().LiveBytes)
	r.Zero(r.stats().PinnedLiveBytes)
	r.refused(errOf(b.Info()), core.ErrInvalidHandle, "closed")
	r.refused(errOf(scope.Alloc(1, 1, core.BufferOptions{})), core.ErrInvalidHandle, "scope is closed")
	r.neverHandsOut(ptr, kib, other)
	r.Equal(ptr, r.raw(kib, s))
	resume()
	saw(1)
}

func TestPhasesOfAScopeShareMemory(t *testing.T) {
	const size = 16 * mib
	r := newRig(t)
	s := r.stream()
	scope := must(r.pool.Scope(s))(r)
	r.stall(s)
	for phase := range byte(20) {
		b := r.temporary(scope, size)
		r.NoError(errors.Join(b.FillRange([]byte{phase}, s, 0, kib), b.Close()))
	}
	r.Equal(size, r.stats().PeakReservedBytes)
}

func TestScopeLeavesWhatTookItsTemporariesPlace(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	scope := must(r.pool.Scope(s))(r)
	r.NoError(r.temporary(scope, kib).Close())
	successor := r.filled(kib, 1, s)
	r.NoError(scope.End())
	r.holds(successor, 1)
}

func TestScopesNest(t *testing.T) {
	r := newRig(t)
	outer := must(r.pool.Scope(r.stream()))(r)
	first, second := must(outer.Scope())(r), must(outer.Scope())(r)
	for i, scope := range []core.Scope{outer, first, second, must(second.Scope())(r)} {
		r.temporary(scope, kib<<i)
	}
	r.NoError(first.End())
	r.Equal((1+4+8)*kib, r.stats().LiveBytes)
	r.NoError(outer.End())
	r.Zero(r.stats().LiveBytes)
	r.refused(errOf(second.Scope()), core.ErrInvalidHandle, "scope is closed")
	r.NoError(second.End())
}

func TestTemporaryOutlivesItsScopeUnderAGuard(t *testing.T) {
	r := newRig(t)
	s, reader := r.stream(), r.stream()
	scope := must(r.pool.Scope(s))(r)
	b := r.temporary(scope, kib)
	r.fill(b, 1, s)
	g := must(b.Read(reader))(r)
	ptr := must(g.Ptr())(r)
	r.NoError(scope.End())
	r.Equal(kib, r.stats().LiveBytes)

	resume := r.stall(reader)
	saw := r.peek(ptr, reader)
	r.NoError(g.Release())
	r.neverHandsOut(ptr, kib, s)
	resume()
	saw(1)
	r.Zero(r.stats().LiveBytes)
}
