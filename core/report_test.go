package core_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpupool/gpupool/core"
)

func (r *rig) labelled(bytes int, label string, s core.Stream) core.Buffer {
	r.t.Helper()
	return must(r.pool.Alloc(bytes, 1, s, core.BufferOptions{Label: label}))(r)
}

// holders is the lines of the report that follow its totals.
func (r *rig) holders() (lines []string) {
	for line := range strings.Lines(must(r.pool.Report())(r)) {
		if holder, ok := strings.CutPrefix(line, " "); ok {
			lines = append(lines, strings.TrimSpace(holder))
		}
	}
	return lines
}

func TestReportHasALineForEachLabelLargestFirst(t *testing.T) {
	r := newLimitedRig(t, 64*mib)
	s := r.stream()
	r.Empty(r.holders())
	r.labelled(mib, "weights", s)
	r.labelled(2*mib, "weights", s)
	r.labelled(kib, "two\nlines", s)
	r.split(r.labelled(2*kib, "parts", s), halves...)
	r.raw(4*mib, s)
	r.inArena(must(r.pool.Arena(5*mib, core.ArenaOptions{Label: "cache"}))(r), kib)
	must(r.pool.Alloc(6*mib, 1, s, core.BufferOptions{Memory: core.MemoryPinned, Label: "batch"}))(r)
	must(r.secondPool().Alloc(mib, 1, 0, core.BufferOptions{Label: "weights"}))(r)

	r.Equal([]string{
		`5.0 MiB in 1 arena "cache"`,
		`4.0 MiB in 1 raw block`,
		`3.0 MiB in 2 buffers "weights"`,
		`2.0 KiB in 1 buffer "parts"`,
		`1.0 KiB in 1 buffer "two\nlines"`,
		`6.0 MiB in 1 pinned buffer "batch"`,
	}, r.holders())
	r.Regexp(`^live 12 MiB, pending 0 B, reserved \d+ MiB, limit 64 MiB; \w+:0 has .* free\n`, must(r.pool.Report())(r))
}

func TestReportShowsAClosedBufferThatAGuardHolds(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	g := must(r.labelled(mib, "forgotten", s).IntoRead(s))(r)
	r.Equal([]string{`1.0 MiB in 1 buffer "forgotten"`}, r.holders())
	r.NoError(g.Release())
	r.Empty(r.holders())
}

func TestErrorsNameLabels(t *testing.T) {
	r := newLimitedRig(t, 32*mib)
	s := r.stream()
	b := r.labelled(24*mib, "weights", s)
	r.refused(errOf(r.pool.AllocRaw(16*mib, s)), core.ErrOutOfMemory, `24 MiB in 1 buffer "weights"`)

	member := r.inArena(must(r.pool.Arena(mib, core.ArenaOptions{Label: "cache"}))(r), kib)
	g := must(s.Guard([]core.Use{{Buffer: b}, {Buffer: member, Write: true}}, make([]core.View, 2)))(r)
	r.refused(errOf(b.Write(s)), core.ErrConflict, `"weights" has a live read guard`)
	r.refused(b.Partition(nil, nil), core.ErrConflict, `"weights" has a live guard`)
	r.refused(errOf(member.Read(s)), core.ErrConflict, `"cache" has a live write guard`)
	r.NoError(g.Release())
}

func TestScopeLabelsItsLaterTemporariesAndInnerScopes(t *testing.T) {
	r := newRig(t)
	s := r.stream()
	outer := must(r.pool.Scope(s))(r)
	earlier := must(outer.Scope())(r)
	r.temporary(outer, kib)
	r.NoError(outer.SetLabel("sort"))
	r.temporary(earlier, kib)
	r.temporary(outer, 4*kib)
	r.temporary(must(outer.Scope())(r), 4*kib)
	must(outer.Alloc(kib, 1, core.BufferOptions{Label: "keys"}))(r)
	r.Equal([]string{`8.0 KiB in 2 buffers "sort"`, `2.0 KiB in 2 buffers`, `1.0 KiB in 1 buffer "keys"`}, r.holders())

	r.NoError(errors.Join(earlier.End(), outer.End()))
	r.refused(outer.SetLabel("late"), core.ErrInvalidHandle, "scope is closed")
	r.temporary(must(r.pool.Scope(s))(r), kib)
	r.Equal([]string{`1.0 KiB in 1 buffer`}, r.holders())
}

func TestReportShowsAClosedArenaThatAGuardHolds(t *testing.T) {
	r := newRig(t)
	arena := must(r.pool.Arena(mib, core.ArenaOptions{Label: "forgotten"}))(r)
	g := must(r.inArena(arena, kib).Read(r.stream()))(r)
	r.NoError(arena.Close())
	r.Equal([]string{`1.0 MiB in 1 arena "forgotten"`}, r.holders())
	r.NoError(g.Release())
	r.Empty(r.holders())
}
