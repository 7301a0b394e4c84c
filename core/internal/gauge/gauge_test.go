package gauge_test

import (
	"flag"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpupool/gpupool/core/internal/gauge"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func TestTotalAndPeakAreExact(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			g           gauge.Gauge
			total, peak int64
		)
		shares := []*gauge.Share{{}, {}, {}, {}}
		which := rapid.IntRange(0, len(shares)-1)
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				n := rapid.Int64Range(0, 1000).Draw(t, "n")
				g.Add(shares[which.Draw(t, "share")], n)
				total += n
				peak = max(peak, total)
			},
			"sub": func(t *rapid.T) {
				n := rapid.Int64Range(0, total).Draw(t, "n")
				g.Sub(shares[which.Draw(t, "share")], n)
				total -= n
			},
			"merge": func(t *rapid.T) {
				from := which.Draw(t, "share")
				g.Merge(shares[(from+1)%len(shares)], shares[from])
				shares[from] = new(gauge.Share)
			},
			"reset": func(*rapid.T) {
				g.ResetPeak()
				peak = total
			},
			"": func(t *rapid.T) {
				gotTotal, gotPeak := g.Read()
				require.Equal(t, []int64{total, peak}, []int64{gotTotal, gotPeak})
			},
		})
	})
}

func TestThreadsLoseNothing(t *testing.T) {
	const threads, step = 4, 10
	var (
		g      gauge.Gauge
		shares [threads]gauge.Share
		group  sync.WaitGroup
	)
	for i := range threads {
		group.Go(func() {
			for round := range 20_000 {
				g.Add(&shares[i], step)
				g.Sub(&shares[(i+round)%threads], step)
			}
			g.Add(&shares[i], 1)
		})
	}
	group.Wait()
	total, peak := g.Read()
	require.EqualValues(t, threads, total)
	require.GreaterOrEqual(t, peak, int64(step))
}
