package ranges_test

import (
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

const unit = ranges.Unit

func init() { _ = flag.Set("rapid.seed", "1") }

// row is a region of taken ranges, of so many units each.
func row(s *ranges.Space, units ...uint64) (all []*ranges.Range) {
	var total uint64
	for _, n := range units {
		total += n * unit
	}
	rest := s.Add(0, total)
	for _, n := range units[:len(units)-1] {
		all, rest = append(all, rest), s.Split(rest, n*unit)
	}
	return append(all, rest)
}

func TestOnlyRangesOfOneKindAndRegionCoalesce(t *testing.T) {
	var (
		s            ranges.Space
		ours, theirs ranges.Bins
	)
	r := row(&s, 1, 2, 4, 8)
	r[0].Stamp, r[2].Stamp = 7, 3
	s.Free(&theirs, r[3])
	s.Free(&ours, s.Add(15*unit, unit))
	s.Free(&ours, r[0])
	s.Free(&ours, r[2])
	joined := s.Free(&ours, r[1])
	require.Equal(t, []uint64{0, 7 * unit, 7}, []uint64{joined.Offset, joined.Size, joined.Stamp})

	joined = s.Free(&ours, r[3])
	require.True(t, joined.Whole())
	require.EqualValues(t, 15*unit, joined.Size)
	require.Zero(t, theirs.Bytes())
	require.EqualValues(t, 7, s.Carve(joined, unit, unit).Stamp)
}

func TestDroppedRangeEndsItsRegion(t *testing.T) {
	var s ranges.Space
	r := row(&s, 1, 1, 1)
	s.Drop(r[1])
	require.True(t, r[0].Whole() && r[2].Whole())
}

func TestSmallestAndLargestSizesFitExactly(t *testing.T) {
	for _, size := range []uint64{unit, 65 * unit, ranges.MaxSize - unit, ranges.MaxSize} {
		var (
			s    ranges.Space
			free ranges.Bins
		)
		s.Free(&free, s.Add(0, size))
		require.Nil(t, s.Alloc(&free, size+unit, unit))
		require.Equal(t, size, s.Alloc(&free, size, unit).Size)
	}
}

// gaps are the sizes of the runs between taken ranges, which are sorted.
func gaps(taken []*ranges.Range, total uint64) (sizes []uint64) {
	from := uint64(0)
	for _, r := range slices.Concat(taken, []*ranges.Range{{Offset: total}}) {
		if r.Offset != from {
			sizes = append(sizes, r.Offset-from)
		}
		from = r.End()
	}
	return sizes
}

func TestFreeRangesAreExactlyTheGaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const total = 4096 * unit
		var (
			s     ranges.Space
			free  ranges.Bins
			taken []*ranges.Range
		)
		s.Free(&free, s.Add(0, total))
		sizes := rapid.Map(rapid.Uint64Range(1, 1500), func(n uint64) uint64 { return n * unit })
		t.Repeat(map[string]func(*rapid.T){
			"alloc": func(t *rapid.T) {
				size, align := sizes.Draw(t, "size"), uint64(unit)<<rapid.IntRange(0, 6).Draw(t, "shift")
				r := s.Alloc(&free, size, align)
				if r == nil {
					padded := ranges.Padded(size, align)
					for _, gap := range gaps(taken, total) {
						require.LessOrEqual(t, gap, padded+padded/32, "a gap was overlooked")
					}
					return
				}
				require.Equal(t, size, r.Size)
				require.Zero(t, r.Offset%align)
				taken = append(taken, r)
				slices.SortFunc(taken, func(a, b *ranges.Range) int { return int(a.Offset) - int(b.Offset) })
			},
			"free": func(t *rapid.T) {
				if len(taken) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(taken)-1).Draw(t, "which")
				s.Free(&free, taken[i])
				taken = slices.Delete(taken, i, i+1)
			},
			"": func(t *rapid.T) {
				require.NoError(t, free.Check())
				for _, least := range []uint64{0, 100 * unit} {
					var listed []uint64
					for r := range free.AtLeast(least) {
						listed = append(listed, r.Size)
					}
					want := slices.DeleteFunc(gaps(taken, total), func(gap uint64) bool { return gap < least })
					require.ElementsMatch(t, want, listed)
				}
			},
		})
	})
}
