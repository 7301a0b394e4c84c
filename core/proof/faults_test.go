package proof

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A scenario is a short program of some kinds of operation, from its first call to Close.
type scenario struct {
	name  string
	limit int
	mix   [][]operation
}

var scenarios = []scenario{
	{"blocks", 0, [][]operation{blockOperations, streamOperations, poolOperations}},
	{"page moves", 12 << 20, [][]operation{blockOperations, blockOperations, streamOperations, poolOperations}},
	{"guards", 0, [][]operation{bufferOperations, guardOperations, streamOperations}},
	{"parts and scopes", 16 << 20, [][]operation{partitionOperations, scopeOperations, guardOperations}},
	{"transfers", 0, [][]operation{bufferOperations, transferOperations, transferOperations, streamOperations}},
	{"staging", 0, [][]operation{stagingOperations, streamOperations, poolOperations}},
	{"arenas", 12 << 20, [][]operation{arenaOperations, arenaOperations, transferOperations}},
	{"graphs", 0, [][]operation{graphOperations, graphOperations, bufferOperations, streamOperations}},
}

// An injection is a way for driver calls to fail.
type injection struct {
	name string
	err  error
	// calls is how many fail in a row. It defeats a second try, which is all that a call to destroy
	// something ever gets, so a longer run spares those and ends before Close.
	calls int
}

var injections = []injection{
	{"one failure", sim.ErrInjected, 1},
	{"out of memory", driver.ErrOutOfMemory, 1},
	{"three failures", sim.ErrInjected, 3},
	{"sticky error", sim.ErrFault, 1},
	{"shutdown", driver.ErrShutdown, 1},
}

func TestEachDriverCallFails(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that each run makes the same calls
	seeds, stride := setting(t, "GPUPOOL_PROOF_FAULT_SEEDS", 1), 1
	if os.Getenv("GPUPOOL_PROOF_FAULT_SEEDS") == "" {
		stride = 7
	}
	for _, s := range scenarios {
		for _, way := range injections {
			t.Run(s.name+"/"+way.name, func(t *testing.T) {
				runs := 0
				for seed := range uint64(seeds) {
					for n := 1; s.run(t, seed, way, n); n += stride {
						runs++
					}
				}
				require.Positive(t, runs)
				t.Logf("%d runs", runs)
			})
		}
	}
}

// run fails the nth driver call of the scenario, and reports whether there was one.
func (s scenario) run(t *testing.T, seed uint64, way injection, n int) (failed bool) {
	const steps, stepsAfter = 60, 10
	w := simulate(func(f failure) { t.Fatalf("seed %d, call %d:\n%v", seed, n, f) }, setup{
		sim.Config{Seed: seed, Devices: 1, Lazy: true, Granularity: 512 << 10},
		core.PoolOptions{Limit: s.limit, StagingLimit: 256 << 10},
	})
	defer w.sim.Close()
	w.mix = mixOf(s.mix...)
	w.addForeignStream(w.devices[0], false)

	lasting := way.err == sim.ErrFault || way.err == driver.ErrShutdown //nolint:errorlint // They are not wrapped.
	var left atomic.Int64
	left.Store(int64(n + way.calls))
	w.inject(func(method string) error {
		if way.calls > 1 && strings.HasPrefix(method, "Destroy") {
			return nil
		}
		if now := left.Add(-1); now <= 0 || now > int64(way.calls) {
			return nil
		}
		w.broken.Store(lasting)
		return way.err
	})
	failing := func() bool { return left.Load() <= int64(way.calls) }

	for i := uint64(0); i < steps && !w.broken.Load(); i++ {
		w.step(i)
	}
	if way.calls > 1 || failing() && !lasting {
		w.inject(nil) // the pool still works
		for i := range uint64(stepsAfter) {
			w.step(steps + i)
		}
	}
	if lasting {
		w.finishBroken(way.err)
	} else {
		w.finish()
	}
	return failing()
}

// finishBroken is finish on a driver that may fail for good at any call, and then gives nothing back.
func (w *workload) finishBroken(cause error) {
	d := w.devices[0]
	if w.broken.Load() && errors.Is(cause, sim.ErrFault) {
		w.checkEveryCallReports(d, cause)
	}
	w.empty()
	w.sim.Drain()
	w.closePools()
	if w.verify(); errors.Is(cause, sim.ErrFault) && !d.watch.closed.Load() {
		w.failf("Close did not finish: the driver still has %+v", w.sim.Live())
	}
}

func (w *workload) checkEveryCallReports(d *device, fault error) {
	s := w.streams[0].handle
	errs := []error{
		errorOf(d.pool.AllocRaw(1, s)), errorOf(d.pool.Alloc(1, 1, 0, core.BufferOptions{})), errorOf(d.pool.NewStream()),
		errorOf(d.pool.Stage(s, core.StageOptions{})), errorOf(d.pool.Arena(1, core.ArenaOptions{})),
		errorOf(d.pool.Stats()), errorOf(s.Fence()), s.Synchronize(), d.pool.Trim(),
	}
	for _, b := range w.buffers {
		errs = append(errs, errorOf(b.handle.Read(s)), errorOf(b.handle.ReadBlocking()))
	}
	if i := slices.IndexFunc(errs, func(err error) bool { return !errors.Is(err, fault) }); i >= 0 {
		w.failf("after a sticky error, call %d gave %v", i, errs[i])
	}
}

func errorOf[T any](_ T, err error) error { return err }
