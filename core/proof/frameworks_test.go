package proof

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

func TestFrameworkPrograms(t *testing.T) {
	const steps = 400
	wanted, first := setting(t, "GPUPOOL_PROOF_OPERATIONS", 20_000)/4, setting(t, "GPUPOOL_PROOF_SEED", 1)
	var threads [3]thread
	for i := range threads {
		threads[i] = startThread(t)
	}
	moves := 0
	for seed := first; (seed-first)*steps < max(wanted, 20*steps); seed++ {
		p := newProgram(uint64(seed), threads[:], func(f failure) {
			t.Fatalf("GPUPOOL_PROOF_SEED=%d:\n%v", seed, f)
		})
		for range steps {
			p.step()
		}
		moves += p.finish()
	}
	require.Positive(t, moves)
}

// A thread runs functions on one thread of the system, one at a time.
type thread chan func()

func startThread(t *testing.T) thread {
	jobs := make(thread)
	go func() {
		runtime.LockOSThread()
		for job := range jobs {
			job()
		}
	}()
	t.Cleanup(func() { close(jobs) })
	return jobs
}

// A program uses frameworks as their users do. It is right under their rule, and under none that
// lets a block reach another stream sooner.
type program struct {
	fatal   func(failure) // does not return
	journal []string
	dice    *rand.Rand
	machine *sim.Machine
	threads []thread
	// limit is on the first device, where all arrays are. The second only has streams that read them.
	limit int
	gpus  [2]*gpu
	// flaky says that the driver fails the pool at random, and inPool that it would do so now.
	flaky, inPool bool
	wrong         error // found by a kernel

	queues  []*queue
	arrays  []*array
	pinned  []*array // of the first framework
	made    byte
	capture *recording
	graphs  []*recording
	// announced counts the BeginCapture calls that have no capture behind them.
	announced int
}

type gpu struct {
	own  *sim.Device
	user sim.User
	pool core.Pool
	// frameworks stand for PyTorch and CuPy. Each also serves streamless blocks, as for Numba.
	frameworks [2]core.Framework
}

// A queue is one of the program's streams.
type queue struct {
	gpu     *gpu
	handle  driver.Stream
	thread  int // that it belongs to, if the handle is PerThread
	lasting bool
	// debts are uses of blocks that have been dropped since. The stream that a framework allocated
	// those on must wait for them before it uses another block from that framework.
	debts [2][]driver.Event
}

func (q *queue) String() string {
	return fmt.Sprintf("stream %#x of thread %d on GPU %d", uintptr(q.handle), q.thread, q.gpu.own.Info().Ordinal)
}

func newProgram(seed uint64, threads []thread, fatal func(failure)) *program {
	p := &program{fatal: fatal, threads: threads, dice: rand.New(rand.NewPCG(seed, 2))}
	config := sim.Config{Seed: seed, Lazy: !p.chance(4), IdlePolls: []int{0, 3, 60}[p.dice.IntN(3)], CapacityBytes: 1 << 30}
	if p.chance(2) {
		p.limit = (24 + p.dice.IntN(24)) * mebibyte
	}
	config.NoContextEvents = seed%4 == 3
	config.NoVirtualMemory = seed%5 == 4
	p.machine = sim.New(config)
	for ordinal := range p.gpus {
		p.gpus[ordinal] = p.openGPU(ordinal)
	}
	home := p.gpus[0]
	p.queues = []*queue{{gpu: home, handle: driver.Legacy, lasting: true}}
	for thread := range 2 {
		p.queues = append(p.queues, &queue{gpu: home, handle: driver.PerThread, thread: thread})
	}
	for _, g := range p.gpus {
		p.addQueue(g, true)
		p.addQueue(g, false)
	}
	p.addQueue(home, true)
	p.flaky = p.chance(6)
	faults := rand.New(rand.NewPCG(seed, 3))
	p.machine.Intercept(func(method string) error {
		if p.flaky && p.inPool && method != "DestroyEvent" && faults.IntN(12) == 0 {
			return sim.ErrInjected
		}
		return nil
	})
	return p
}

func (p *program) openGPU(ordinal int) *gpu {
	own, ownErr := p.machine.Open(ordinal)
	pools, err := p.machine.Open(ordinal)
	p.must(errors.Join(ownErr, err))
	g := &gpu{own: own, user: own.User()}
	g.pool, err = core.OpenDriver(pools, core.PoolOptions{Limit: p.limit})
	p.must(err)
	for i, name := range []string{"PyTorch", "CuPy"} {
		g.frameworks[i], err = g.pool.NewFramework(name)
		p.must(err)
	}
	return g
}

func (p *program) addQueue(g *gpu, lasting bool) {
	handle, err := g.user.CreateStream()
	p.must(err)
	p.queues = append(p.queues, &queue{gpu: g, handle: handle, lasting: lasting})
}

func (p *program) chance(oneIn int) bool { return p.dice.IntN(oneIn) == 0 }

func (p *program) logf(format string, args ...any) {
	p.journal = append(p.journal, fmt.Sprintf(format, args...))
}

func (p *program) must(err error) {
	if err != nil {
		p.fatal(failure{err, p.journal})
	}
}

// choose returns one of the items that suit, or nil.
func choose[T any](p *program, items []*T, suits func(*T) bool) *T {
	for _, i := range p.dice.Perm(len(items)) {
		if suits(items[i]) {
			return items[i]
		}
	}
	return nil
}

// use makes the stream's handle mean that stream, and returns it.
func (q *queue) use() driver.Stream {
	q.gpu.user.SwitchThread(q.thread)
	return q.handle
}

// call makes a call of the pool on a thread that may name the stream, if there is one. No call of
// a framework may make a stream wait, but for the pool's own witness of a capture.
func (p *program) call(q *queue, call func() error) (err error) {
	on := p.threads[p.dice.IntN(len(p.threads))]
	if q != nil && q.use() == driver.PerThread {
		on = p.threads[q.thread]
	}
	waits, done := p.machine.Calls("Wait"), make(chan error)
	p.inPool = true
	on <- func() { done <- call() }
	err, p.inPool = <-done, false
	if captured := p.capture != nil && q == p.capture.queue; p.machine.Calls("Wait") != waits && !captured {
		p.must(errors.New("the pool made a stream wait"))
	}
	return err
}

// ok reports whether a call succeeded. It may fail only where the program gave it cause.
func (p *program) ok(err error) bool {
	held := p.capture != nil || p.announced > 0
	switch {
	case err == nil:
		return true
	case p.flaky, held && errors.Is(err, core.ErrCapture):
	case errors.Is(err, core.ErrOutOfMemory) && (held || len(p.graphs) > 0):
	default:
		p.must(err)
	}
	return false
}

func (p *program) step() {
	total := 0
	for _, s := range programSteps {
		total += s.weight
	}
	roll := p.dice.IntN(total)
	for _, s := range programSteps {
		if roll -= s.weight; roll < 0 {
			s.run(p)
			break
		}
	}
	p.must(errors.Join(p.machine.Err(), p.wrong, p.gpus[0].pool.Check()))
}

// finish requires that nothing is left behind, and returns how many pages were moved.
func (p *program) finish() (moves int) {
	p.flaky = false
	if p.capture != nil {
		p.endCapture()
	}
	for len(p.graphs) > 0 {
		p.destroyGraph()
	}
	for p.announced > 0 {
		p.withdraw()
	}
	home := p.gpus[0]
	if p.chance(2) {
		p.logf("close the frameworks under their arrays")
		p.must(errors.Join(home.frameworks[0].Close(), home.frameworks[1].Close()))
	} else {
		for len(p.arrays) > 0 {
			p.drop(p.arrays[0])
		}
		for len(p.pinned) > 0 {
			p.dropPinned()
		}
	}
	p.must(home.pool.Trim())
	stats, err := home.pool.Stats()
	p.must(errors.Join(err, home.pool.Check()))
	if stats.ReservedBytes != 0 || stats.PinnedBytes != 0 {
		p.must(fmt.Errorf("memory is left behind: %+v", stats))
	}
	for _, g := range p.gpus {
		p.must(g.pool.Close())
	}
	p.machine.Drain()
	p.must(errors.Join(p.machine.Err(), p.wrong, p.machine.Close()))
	return stats.PageMoves
}
