package proof

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// An operation is one kind of step. It does nothing if it finds nothing to work on.
type operation struct {
	name   string
	weight int
	do     func(*workload)
	// blocks says that it may make the host wait in the driver.
	blocks bool
}

// A mix is operations, each as often as its weight.
type mix []*operation

func mixOf(groups ...[]operation) (m mix) {
	for _, op := range slices.Concat(groups...) {
		m = append(m, slices.Repeat(mix{&op}, op.weight)...)
	}
	return m
}

var groups = [][]operation{
	streamOperations, blockOperations, bufferOperations, guardOperations, transferOperations,
	partitionOperations, scopeOperations, arenaOperations, stagingOperations, graphOperations, poolOperations,
}

// A failure is a broken guarantee, with the steps that led to it.
type failure struct {
	err     error
	journal []string
}

// String ends with the words that ci/mutants.py looks for.
func (f failure) String() string {
	return fmt.Sprintf("%s\nbroken guarantee: %v", strings.Join(f.journal, "\n"), f.err)
}

// A workload is a correct program over the whole API, and its model of what the pools hold.
type workload struct {
	fatal   func(failure) // does not return
	journal []string
	seed    uint64
	source  *rand.PCG
	dice    *rand.Rand
	mix     mix
	// worked counts the steps that found something to do, and shortages the calls of the pressure handler.
	worked, shortages int

	// sim is nil on a real device.
	sim *simulation
	// windowWords is the most that a kernel writes or checks at once. The simulator is told of the
	// whole range even so.
	windowWords int
	// scale multiplies the size of what is large.
	scale int
	// injecting says that the driver fails on purpose, injected that it has at some time, and broken
	// that it does for good.
	injecting, injected bool
	broken              atomic.Bool
	// full says that the device has no memory to spare, so the driver may refuse any new object.
	full bool

	lastID       int
	devices      []*device
	streams      []*stream
	blocks       []*block
	buffers      []*buffer
	guards       []*guard
	wholes       []*whole
	scopes       []*scope
	arenas       []*arena
	transactions []*transaction
	graphs       []*graph
	capture      *capture
}

// newWorkload has every operation in its mix, and a few groups of them more often.
func newWorkload(fatal func(failure), seed uint64) *workload {
	w := &workload{fatal: fatal, seed: seed, source: rand.NewPCG(seed, seed), windowWords: math.MaxInt32, scale: 1}
	w.dice = rand.New(w.source)
	favoured := slices.Clone(groups)
	for range 3 {
		favoured = append(favoured, slices.Repeat([][]operation{pick(w, groups)}, w.dice.IntN(6))...)
	}
	w.mix = mixOf(favoured...)
	return w
}

func (w *workload) addDevice(d *device, pools driver.Device, options core.PoolOptions) {
	w.must(d.openPool(pools, options))
	_, err := d.pool.OnPressure(func(int) {
		w.shortages++
		w.freeSpare(d)
	})
	w.must(err)
	w.devices = append(w.devices, d)
	w.addOwnStream(d)
	w.addOwnStream(d)
}

// step does the operation that a number chooses, and checks all that can be checked.
func (w *workload) step(number uint64) {
	w.source.Seed(w.seed^number*0x9E3779B97F4A7C15, number)
	ops := w.mix
	if w.capture != nil && w.chance(2) {
		ops = captureMix
	}
	op := pick(w, ops)
	mayBlock := op.blocks || w.sim == nil || w.capture != nil || w.injecting
	var waits int
	if !mayBlock {
		waits = w.sim.waits()
	}
	w.logf("%s", op.name)
	mark := len(w.journal)
	if op.do(w); len(w.journal) == mark {
		w.journal = w.journal[:mark-1]
		return
	}
	w.worked++
	if !mayBlock && w.sim.waits() != waits {
		w.failf("%s blocked the host", op.name)
	}
	w.verify()
	for _, d := range w.devices {
		w.must(d.pool.Check())
	}
	const keptLines = 4096
	if len(w.journal) > 2*keptLines {
		w.journal = slices.Clone(w.journal[keptLines:])
	}
}

func (w *workload) verify() {
	if w.sim != nil {
		w.must(w.sim.verdict())
	}
	for _, d := range w.devices {
		w.must(d.verdict())
	}
}

func (w *workload) logf(format string, args ...any) {
	w.journal = append(w.journal, fmt.Sprintf(format, args...))
}

func (w *workload) failf(format string, args ...any) {
	w.fatal(failure{fmt.Errorf(format, args...), w.journal})
}

func (w *workload) must(err error) {
	if err != nil {
		w.failf("%w", err)
	}
}

// ok reports whether a call to the pool succeeded. It may fail only with a code that the caller
// expects, or for a cause that the workload brought about.
func (w *workload) ok(err error, expected ...core.Code) bool {
	if err == nil {
		return true
	}
	w.logf("    -> %v", err)
	failed, ours := errors.AsType[*core.Error](err)
	switch {
	case !ours || failed.Message == "":
		w.failf("an unclear error: %#v", err)
	case slices.Contains(expected, failed.Code):
	case failed.Code == core.ErrCapture && w.capture != nil:
	case w.injecting && (failed.Code == core.ErrDevice || failed.Code == core.ErrOutOfMemory):
	case w.injected && strings.Contains(failed.Message, "contents were lost"):
	case w.full && failed.Code == core.ErrOutOfMemory:
	default:
		w.verify()
		w.failf("an unexpected error: %w", err)
	}
	return false
}

// allocated is ok for a call that needs device memory.
func (w *workload) allocated(d *device, err error) bool {
	if d.tight {
		return w.ok(err, core.ErrOutOfMemory)
	}
	return w.ok(err)
}

// allocatedOne is allocated for a request of so many bytes. It may not fail if waiting would
// have made room.
func (w *workload) allocatedOne(d *device, bytes int, err error) bool {
	if w.allocated(d, err) {
		return true
	}
	switch {
	case !errors.Is(err, core.ErrOutOfMemory), w.injected:
	case w.sim == nil: // a real device has other users
	case w.capture != nil: // which keeps the pool from waiting
	case w.sim.graphEnding:
		w.sim.Drain()
		w.sim.graphEnding = false
	default:
		before := w.sim.waits()
		w.must(d.pool.Trim())
		w.sim.excusedWaits += w.sim.waits() - before
		room, err := d.pool.Available()
		if w.must(err); room >= bytes {
			w.failf("a request for %d bytes failed, and a Trim then made room for %d", bytes, room)
		}
	}
	return false
}

// refused checks that a misuse got its error.
func (w *workload) refused(err error, code core.Code) {
	if w.ok(err, code) {
		w.failf("a misuse succeeded, in place of failing with code %d", code)
	}
}

// own checks the result of a call that the test makes to the driver, which is not failed on purpose.
func (w *workload) own(call func() error) {
	if w.sim != nil {
		w.sim.ownCall.Store(true)
		defer w.sim.ownCall.Store(false)
	}
	if err := call(); !errors.Is(err, sim.ErrFault) && !errors.Is(err, driver.ErrShutdown) {
		w.must(err)
	}
}

// granted reports whether the driver gave the test an object of its own. Only a full device may refuse.
func (w *workload) granted(err error) bool {
	if !w.full || err == nil || !strings.HasSuffix(err.Error(), cudaOutOfMemory) {
		w.must(err)
	}
	return err == nil
}

const cudaOutOfMemory = "CUDA error 2"

// end closes a handle, at times as a finalizer would.
func end[H ~uint64](w *workload, h H, closeNow func(H) error) (discarded bool) {
	if discarded = w.chance(6); discarded {
		w.logf("    discarded")
		core.Discard(core.Handle(h))
		w.drainDiscards()
	} else {
		w.ok(closeNow(h))
	}
	w.must(closeNow(h)) // closing twice is harmless
	return discarded
}

func (w *workload) drainDiscards() {
	_, err := w.devices[0].pool.Stats()
	w.ok(err, core.ErrInvalidHandle)
}

func (w *workload) newID() int {
	w.lastID++
	return w.lastID
}

// chance is true once in so many times.
func (w *workload) chance(times int) bool { return w.dice.IntN(times) == 0 }

// upTo is log-uniform from 1 to most.
func (w *workload) upTo(most int) int { return int(math.Pow(float64(most)+1, w.dice.Float64())) }

// size is a count of words: mostly small, at times a good part of a slab, or too large for one.
func (w *workload) size() int {
	const mebiword = 1 << 20 / wordBytes
	switch w.dice.IntN(16) {
	case 0, 1:
		return 4*mebiword + w.dice.IntN(5*mebiword*w.scale)
	case 2, 3, 4:
		return w.dice.IntN(2*mebiword*w.scale) + 1
	}
	return w.upTo(16 << 10)
}

// freshRun is new contents for a window of so many words: the first, the last, or any.
func (w *workload) freshRun(words int) run {
	count := min(words, w.windowWords)
	if words > 0 && w.chance(3) {
		count = w.upTo(count)
	}
	from := pick(w, []int{0, words - count, w.dice.IntN(words - count + 1)})
	return run{from, from + count, w.dice.Uint32(), 1}
}

// pick returns any of the items, or the zero value if there are none.
func pick[T any](w *workload, items []T) (item T) {
	if len(items) > 0 {
		item = items[w.dice.IntN(len(items))]
	}
	return item
}

// pickIf returns an item that suits, or nil. It favours the newest, whose work is still pending.
func pickIf[T any](w *workload, items []*T, suits func(*T) bool) *T {
	if len(items) == 0 {
		return nil
	}
	first := len(items) - w.upTo(len(items))
	for i := range items {
		if item := items[(first+i)%len(items)]; suits(item) {
			return item
		}
	}
	return nil
}

func remove[T any](items *[]*T, item *T) {
	*items = slices.DeleteFunc(*items, func(other *T) bool { return other == item })
}

// memory is a block or a buffer, as kernels see it.
type memory struct {
	words  int
	pinned bool
	contents
}

// exercise checks what is known of the memory at addr, and may write some more. With no stream,
// the host does.
func (w *workload) exercise(s *stream, addr uint64, m *memory, write bool) {
	if m.words == 0 || w.broken.Load() { // a broken driver cannot even wait for the work
		return
	}
	if s != nil && w.sim != nil {
		w.must(s.device.sim.Touch(s.raw, addr, uint64(m.words*wordBytes), write))
	}
	for _, r := range m.contents {
		w.runKernel(check, s, addr, r.clip(r.from, r.from+w.windowWords), m.pinned)
		if r.words() > w.windowWords {
			w.runKernel(check, s, addr, r.clip(r.to-w.windowWords, r.to), m.pinned)
		}
	}
	if write {
		r := w.freshRun(m.words)
		w.runKernel(paint, s, addr, r, m.pinned)
		m.contents = m.with(r)
	}
}

func (w *workload) runKernel(k kernel, s *stream, addr uint64, r run, pinned bool) {
	if s == nil {
		w.must(w.devices[0].now(k, addr, r, pinned))
	} else {
		w.must(s.device.launch(k, s.raw, addr, r, w.delay()))
	}
}

// delay is how many cycles a kernel idles: now and then, as long as dozens of steps take.
func (w *workload) delay() int {
	if w.chance(16) {
		return w.dice.IntN(2_000_000)
	}
	return 0
}
