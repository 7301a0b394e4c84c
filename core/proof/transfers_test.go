package proof

import (
	"encoding/binary"

	"github.com/gpupool/gpupool/core"
)

var transferOperations = []operation{
	{"upload", 6, (*workload).upload, false},
	{"download", 2, (*workload).download, true},
	{"fill", 3, (*workload).fill, false},
	{"copy", 4, (*workload).copyRange, false},
	{"launch", 4, (*workload).launch, false},
	{"unload the kernels", 1, (*workload).unloadKernels, false},
}

var stagingOperations = []operation{
	{"open a transaction", 4, (*workload).openTransaction, false},
	{"stage", 8, (*workload).stageMore, false},
	{"end a transaction", 4, (*workload).closeTransaction, false},
}

// transfer makes a call that guards for itself, and reports whether it succeeded.
func (w *workload) transfer(s *stream, uses []use, byKernel bool, call func() error) bool {
	done := w.claim(s, uses, byKernel, call, core.ErrOutOfMemory) // open transactions may fill staging
	settle(uses, w.moment(s), !done && s == nil)
	for _, u := range uses {
		if !done && u.write && !u.guarded() {
			u.contents = nil
		}
	}
	return done
}

// transferRun is a fresh run, now and then long enough to go in pieces.
func (w *workload) transferRun(words int) run {
	if count := min(words, w.upTo(400<<10*w.scale)); w.chance(4) {
		from := w.dice.IntN(words - count + 1)
		return run{from, from + count, w.dice.Uint32(), 1}
	}
	return w.freshRun(min(words, 1<<20))
}

func (w *workload) upload() {
	b, s := w.anyBuffer(), w.anyStream()
	if b == nil || s == nil {
		return
	}
	r := w.transferRun(b.words)
	data := make([]byte, r.bytes())
	r.encode(data)
	if w.transfer(s, []use{{b, true}}, false, func() error { return b.handle.Upload(data, s.handle, r.from) }) {
		b.contents = b.with(r)
	}
	clear(data) // it is the caller's again
}

func (w *workload) download() {
	b := w.anyBuffer()
	if b == nil {
		return
	}
	span := pick(w, b.contents)
	if w.chance(2) {
		span = w.transferRun(b.words)
	}
	data := make([]byte, span.bytes())
	if w.transfer(nil, []use{{b, false}}, false, func() error { return b.handle.Download(data, span.from) }) {
		for _, r := range b.slice(span.from, span.to, 0) {
			w.must(r.compare(r.offset(), data[r.offset():][:r.bytes()]).err())
		}
	}
}

func (w *workload) fill() {
	b, s := w.anyBuffer(), w.anyStream()
	if b == nil || s == nil {
		return
	}
	r := w.transferRun(b.words)
	r.step = 0
	pattern := binary.LittleEndian.AppendUint32(nil, r.base)
	filled := w.transfer(s, []use{{b, true}}, false, func() error {
		if r.words() == b.words {
			return b.handle.Fill(pattern, s.handle)
		}
		return b.handle.FillRange(pattern, s.handle, r.from, r.words())
	})
	if filled {
		b.contents = b.with(r)
	}
}

func (w *workload) copyRange() {
	to, from, s := w.anyBuffer(), w.anyBuffer(), w.anyStream()
	if to == from || s == nil {
		return
	}
	source := pick(w, from.contents)
	count := min(source.words(), to.words)
	at := w.dice.IntN(to.words - count + 1)
	copied := w.transfer(s, []use{{to, true}, {from, false}}, false, func() error {
		if count == max(to.words, from.words) {
			return to.handle.CopyFrom(from.handle, s.handle)
		}
		return to.handle.CopyRange(from.handle, s.handle, at, source.from, count)
	})
	if copied {
		to.contents = to.replace(at, at+count, from.slice(source.from, source.from+count, at)...)
	}
}

// launch runs a kernel through the pool, which guards its argument.
func (w *workload) launch() {
	b, s := w.anyBuffer(), w.anyStream()
	if b == nil || s == nil || b.words == 0 || !w.loadKernels(s.device) {
		return
	}
	k, r, arg := paint, w.freshRun(b.words), core.Write(b.handle)
	if len(b.contents) > 0 && w.chance(2) {
		k, r, arg = check, pick(w, b.contents), core.Read(b.handle)
	}
	launched := w.transfer(s, []use{{b, k == paint}}, true, func() error {
		return s.device.kernels[k].Launch(s.handle, core.Dim{X: gridBlocks(r)}, core.Dim{X: blockThreads},
			arg, r.offset(), s.device.report, r.words(), r.base, r.step, w.delay())
	})
	if launched {
		b.contents = b.with(r)
	}
}

// loadKernels reports whether the pool has its kernels.
func (w *workload) loadKernels(d *device) bool {
	if d.kernels != nil {
		return true
	}
	module, err := d.pool.LoadModule(ptx)
	if !w.allocated(d, err) {
		return false
	}
	defer end(w, module, core.Module.Close)
	for _, name := range kernelNames {
		k, err := module.Kernel(name)
		if !w.allocated(d, err) {
			w.closeKernels(d)
			return false
		}
		d.kernels = append(d.kernels, k)
	}
	return true
}

func (w *workload) unloadKernels() {
	if d := pick(w, w.devices); d.kernels != nil {
		w.logf("    of pool %#x", d.pool)
		w.closeKernels(d)
	}
}

func (w *workload) closeKernels(d *device) {
	for _, k := range d.kernels {
		end(w, k, core.Kernel.Close)
	}
	d.kernels = nil
}

type transaction struct {
	handle core.Transaction
	stream *stream
	pairs  []pair
}

// A pair is staged contents and their device address.
type pair struct {
	memory
	addr uint64
}

func (w *workload) openTransaction() {
	const mostTransactions = 3
	s := w.anyStream()
	if s == nil || len(w.transactions) >= mostTransactions {
		return
	}
	options := core.StageOptions{Mapped: w.chance(3)}
	handle, err := s.device.pool.Stage(s.handle, options)
	if w.logf("    %#x on %v, %+v", handle, s, options); !w.ok(err) {
		return
	}
	t := &transaction{handle: handle, stream: s}
	s.holds++
	w.transactions = append(w.transactions, t)
	if w.stage(t); w.chance(2) {
		w.endTransaction(t)
	}
}

func (w *workload) stageMore() {
	if t := pickIf(w, w.transactions, func(t *transaction) bool { return !t.stream.capturing }); t != nil {
		w.stage(t)
	}
}

// stage adds a few pairs, flushes them, and has kernels read those and some earlier one.
func (w *workload) stage(t *transaction) {
	defer w.limitAllocation(t.stream)()
	var added []pair
	for range 1 + w.dice.IntN(3) {
		p := pair{memory: memory{words: w.upTo(pick(w, []int{1 << 8, 8 << 10, 8 << 10, 64 << 10}))}}
		staged, err := t.handle.Alloc(p.words*wordBytes, wordBytes<<w.dice.IntN(7))
		if w.logf("    %#x: %d bytes at %#x", t.handle, p.words*wordBytes, staged); !w.ok(err, core.ErrOutOfMemory) {
			break
		}
		r := w.freshRun(p.words)
		w.runKernel(paint, nil, uint64(staged.Host), r, true)
		p.addr, p.contents = uint64(staged.Device), contents{r}
		added = append(added, p)
	}
	if !w.ok(t.handle.Flush()) {
		return
	}
	t.pairs = append(t.pairs, added...)
	for _, p := range append(added, pick(w, t.pairs)) {
		w.exercise(t.stream, p.addr, &p.memory, false)
	}
}

func (w *workload) closeTransaction() {
	if t := pick(w, w.transactions); t != nil {
		w.endTransaction(t)
	}
}

func (w *workload) endTransaction(t *transaction) {
	w.logf("    end %#x", t.handle)
	remove(&w.transactions, t)
	if end(w, t.handle, core.Transaction.End) {
		t.stream.noteDiscard()
	}
	w.letGo(t.stream)
}
