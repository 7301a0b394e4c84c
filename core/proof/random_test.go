package proof

import (
	"cmp"
	"flag"
	"os"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// setting is a number from the environment.
func setting(t *testing.T, name string, usual int) int {
	t.Helper()
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(usual)))
	require.NoError(t, err, name)
	return n
}

func TestRandomPrograms(t *testing.T) {
	const programsPerBatch, meanSteps = 20, 500
	wanted, seed := setting(t, "GPUPOOL_PROOF_OPERATIONS", 20_000), setting(t, "GPUPOOL_PROOF_SEED", 1)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // or large transfers would not replay
	var (
		total    tally
		shortest *failure
	)
	defer func() {
		// Addresses differ from run to run, so rapid, which compares messages, is not told them.
		if shortest != nil {
			t.Errorf("the shortest failing program of GPUPOOL_PROOF_SEED=%d:\n%v", seed, shortest)
		}
	}()
	property := func(t *rapid.T) {
		w := simulate(func(f failure) {
			if shortest == nil || len(f.journal) < len(shortest.journal) {
				shortest = &f
			}
			t.Fatal("a guarantee is broken")
		}, randomSetup(rapid.Uint64().Draw(t, "machine")^uint64(seed)<<32))
		defer w.sim.Close()
		if calls := pick(w, []int{0, 0, 0, 0, 0, 0, 4, 40}); calls > 0 {
			w.injectAtRandom(calls)
		}
		t.Repeat(map[string]func(*rapid.T){"step": func(t *rapid.T) {
			w.step(rapid.Uint64().Draw(t, "high")<<32 + rapid.Uint64().Draw(t, "low"))
		}})
		w.inject(nil)
		total.add(w)
		w.finish()
	}
	for name, value := range map[string]int{"checks": programsPerBatch, "steps": meanSteps} {
		require.NoError(t, flag.Set("rapid."+name, strconv.Itoa(value)))
	}
	require.NoError(t, flag.Set("rapid.nofailfile", "true"))
	for ; total.operations < wanted; seed++ {
		require.NoError(t, flag.Set("rapid.seed", strconv.Itoa(seed*1000)))
		rapid.Check(t, property)
	}
	t.Logf("%+v", total)
	require.Positive(t, total.pageMoves)
}

// A tally is how much some workloads have done.
type tally struct{ programs, operations, pageMoves, shortages int }

func (t *tally) add(w *workload) {
	t.programs++
	t.operations += w.worked
	t.shortages += w.shortages
	for _, d := range w.devices {
		stats, err := d.pool.Stats()
		w.must(err)
		t.pageMoves += stats.PageMoves
	}
}
