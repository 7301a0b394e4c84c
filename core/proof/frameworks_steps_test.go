package proof

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
)

var programSteps = []struct {
	weight int
	run    func(*program)
}{
	{24, (*program).allocate},
	{3, (*program).allocateForAnotherStream},
	{3, (*program).allocateStreamless},
	{3, (*program).allocateAsAnotherLibrary},
	{14, (*program).readAndWaitLate},
	{8, (*program).readAndRecord},
	{28, (*program).dropAny},
	{8, (*program).pin},
	{12, (*program).copyPinned},
	{8, (*program).dropPinned},
	{1, (*program).trimPinned},
	{3, (*program).synchronize},
	{2, (*program).replaceStream},
	{1, (*program).trim},
	{2, (*program).beginCapture},
	{10, (*program).stepInCapture},
	{3, (*program).replay},
	{2, (*program).destroyGraph},
	{1, (*program).announce},
	{4, (*program).withdraw},
}

type array struct {
	ptr       core.Ptr
	bytes     int
	value     byte
	framework int
	// origin allocated it, and is nil if it is streamless. written follows its one write.
	origin  *queue
	written driver.Event
	reads   []driver.Event // that the framework was not told of
	graph   *recording     // that writes or reads it, until that is destroyed
}

func (a *array) String() string {
	return fmt.Sprintf("array %d at %#x+%#x", a.value, uint64(a.ptr), a.bytes)
}

// A recording is a capture, which becomes a graph, which replays on the stream that captured it.
type recording struct {
	queue     *queue
	framework int
	announced bool
	broken    bool
	allocated bool
	// parks says that it read a block that was dropped in it before it had allocated any. As under
	// the frameworks' own allocators, it must then not replay once the pool may have let that go.
	parks, spoiled bool
	graph          drivertest.Graph
}

// eager reports whether the stream can be given work that runs now.
func (p *program) eager(q *queue) bool {
	c := p.capture
	return c == nil || q != c.queue && (q.handle != driver.Legacy || c.queue.handle != driver.PerThread)
}

func (p *program) homeQueue() *queue {
	return choose(p, p.queues, func(q *queue) bool { return q.gpu == p.gpus[0] && p.eager(q) })
}

func (p *program) mark(q *queue) driver.Event {
	e, err := q.gpu.own.CreateEvent()
	p.must(errors.Join(err, q.gpu.own.Record(e, q.use())))
	return e
}

func (p *program) wait(q *queue, events ...driver.Event) {
	for _, e := range events {
		p.must(q.gpu.own.Wait(q.use(), e))
	}
}

func (p *program) payDebts(q *queue, framework int) {
	p.wait(q, q.debts[framework]...)
	q.debts[framework] = nil
}

func (p *program) write(q *queue, a *array) {
	user := q.gpu.user
	p.must(user.Touch(q.use(), uint64(a.ptr), uint64(a.bytes), true))
	p.must(user.Write(q.use(), uint64(a.ptr), 1, func(data []byte) { data[0] = a.value }))
}

func (p *program) read(q *queue, a *array) {
	user := q.gpu.user
	p.must(user.Touch(q.use(), uint64(a.ptr), uint64(a.bytes), false))
	p.must(user.Read(q.use(), uint64(a.ptr), 1, func(data []byte) {
		if data[0] != a.value {
			p.wrong = fmt.Errorf("%v holds %d", a, data[0])
		}
	}))
}

// newArray returns nil if the program has enough, or the pool had cause to refuse.
func (p *program) newArray(q *queue, framework int) *array {
	const mostArrays, mostBytes = 12, 12 * mebibyte
	sizes := []int{1, 700, 64 << 10, mebibyte, mebibyte + 1, 2 * mebibyte, 5 * mebibyte}
	a := &array{bytes: sizes[p.dice.IntN(len(sizes))], framework: framework, origin: q}
	live := a.bytes
	for _, other := range p.arrays {
		live += other.bytes
	}
	if len(p.arrays) >= mostArrays || live > mostBytes {
		return nil
	}
	for _, c := range p.graphs {
		c.spoiled = c.spoiled || c.parks && c.queue == q && c.framework == framework
	}
	f := p.gpus[0].frameworks[framework]
	if !p.ok(p.call(q, func() (err error) {
		if q == nil {
			a.ptr, err = f.AllocStreamless(a.bytes)
		} else {
			a.ptr, err = f.Alloc(a.bytes, uintptr(q.handle), q.lasting)
		}
		return err
	})) {
		return nil
	}
	p.made++
	a.value = p.made
	p.logf("framework %d allocates %v on %v", framework, a, q)
	if a.ptr%512 != 0 {
		p.must(fmt.Errorf("%v is not aligned", a))
	}
	p.arrays = append(p.arrays, a)
	return a
}

func (p *program) fill(q *queue, a *array) {
	p.write(q, a)
	a.written = p.mark(q)
}

// allocate pays the stream's debts at the last moment: after the allocation, and before its use.
func (p *program) allocate() {
	q, framework := p.homeQueue(), p.dice.IntN(2)
	if a := p.newArray(q, framework); a != nil {
		p.payDebts(q, framework)
		p.fill(q, a)
	}
}

// allocateForAnotherStream relies on a new block being idle if its stream is.
func (p *program) allocateForAnotherStream() {
	q, framework := p.homeQueue(), p.dice.IntN(2)
	p.payDebts(q, framework)
	p.must(q.gpu.user.Synchronize(q.use()))
	if a := p.newArray(q, framework); a != nil {
		p.fill(p.homeQueue(), a)
		a.reads = append(a.reads, a.written)
	}
}

func (p *program) allocateStreamless() {
	if a := p.newArray(nil, p.dice.IntN(2)); a != nil {
		p.fill(p.homeQueue(), a)
	}
}

// allocateAsAnotherLibrary uses the pool's own blocks, on a stream that the frameworks use too.
func (p *program) allocateAsAnotherLibrary() {
	q, pool := p.homeQueue(), p.gpus[0].pool
	if q.handle == driver.PerThread {
		return
	}
	s, err := pool.WrapStream(uintptr(q.handle), q.lasting)
	p.must(err)
	a := &array{bytes: 2 * mebibyte}
	if a.ptr, err = pool.AllocRaw(a.bytes, s); p.ok(err) {
		p.logf("another library uses %v on %v", a, q)
		p.write(q, a)
		p.must(pool.FreeRaw(a.ptr, s))
	}
	p.must(s.Close())
}

func (p *program) settledArray() *array {
	return choose(p, p.arrays, func(a *array) bool { return a.graph == nil })
}

// readAndWaitLate tells nobody of the read. The array's stream waits for it only after the drop.
func (p *program) readAndWaitLate() {
	if q, a := p.homeQueue(), p.settledArray(); a != nil {
		p.logf("%v reads %v", q, a)
		p.wait(q, a.written)
		p.read(q, a)
		a.reads = append(a.reads, p.mark(q))
	}
}

// readAndRecord is record_stream, before or after the read. No stream ever waits for that read.
func (p *program) readAndRecord() {
	q, a := choose(p, p.queues, p.eager), p.settledArray()
	if a == nil {
		return
	}
	p.logf("%v reads %v, and says so", q, a)
	p.wait(q, a.written)
	p.read(q, a)
	p.must(p.call(q, func() error {
		user := q.gpu.frameworks[a.framework]
		return p.gpus[0].frameworks[a.framework].RecordUse(a.ptr, user, uintptr(q.handle), q.lasting)
	}))
	p.read(q, a)
}

func (p *program) dropAny() {
	if a := p.settledArray(); a != nil {
		p.drop(a)
	}
}

func (p *program) drop(a *array) {
	p.logf("drop %v", a)
	p.arrays = slices.DeleteFunc(p.arrays, func(other *array) bool { return other == a })
	if a.origin != nil {
		a.origin.debts[a.framework] = append(a.origin.debts[a.framework], a.reads...)
	}
	f, calls := p.gpus[0].frameworks[a.framework], p.machine.Calls()
	if p.chance(4) {
		p.must(p.call(nil, func() error { return f.Free(a.ptr) }))
		return
	}
	p.must(p.call(nil, func() error { return f.FreeLater(a.ptr) }))
	if p.machine.Calls() != calls {
		p.must(errors.New("a finalizer's free called the driver"))
	}
}

func (p *program) synchronize() {
	q := choose(p, p.queues, p.eager)
	p.logf("synchronize %v", q)
	p.must(q.gpu.user.Synchronize(q.use()))
}

// replaceStream destroys one with its work pending and its debts unpaid. The next gets its handle.
func (p *program) replaceStream() {
	q := choose(p, p.queues, func(q *queue) bool {
		replays := slices.ContainsFunc(p.graphs, func(c *recording) bool { return c.queue == q })
		return !q.lasting && q.handle != driver.PerThread && p.eager(q) && !replays
	})
	if q != nil {
		p.logf("replace %v", q)
		p.must(q.gpu.user.DestroyStream(q.handle))
		p.queues = slices.DeleteFunc(p.queues, func(other *queue) bool { return other == q })
		p.addQueue(q.gpu, false)
	}
}

// trim requires that only a capture keep the pool from learning of the context's work.
func (p *program) trim() {
	a := p.newArray(p.homeQueue(), 0)
	if a == nil {
		return
	}
	p.drop(a)
	p.logf("trim")
	for _, c := range p.graphs {
		c.spoiled = c.parks
	}
	events := p.machine.Calls("RecordContext", "SynchronizeContext")
	p.ok(p.call(nil, p.gpus[0].pool.Trim))
	// A small block may stay in its slab, and give the trim nothing to wait for.
	if a.bytes > mebibyte && p.capture == nil && p.announced == 0 && !p.flaky && p.machine.Calls("RecordContext", "SynchronizeContext") == events {
		p.must(errors.New("a trim could not ask after the context, though nothing is being captured"))
	}
}

// announce stands for what may or may not be a capture, such as a MemPool that is in use.
func (p *program) announce() {
	if p.ok(p.call(nil, p.gpus[0].frameworks[0].BeginCapture)) {
		p.logf("announce a capture")
		p.announced++
	}
}

func (p *program) withdraw() {
	if p.announced > 0 && p.capture == nil {
		p.logf("withdraw an announcement")
		p.must(p.gpus[0].frameworks[0].EndCapture())
		p.announced--
	}
}

// name shows a framework what the stream is doing.
func (p *program) name(c *recording) {
	f, q := p.gpus[0].frameworks[c.framework], c.queue
	p.must(p.call(q, func() error { return errorOf(f.Alloc(0, uintptr(q.handle), q.lasting)) }))
}

// beginCapture gives the pool one way to know of it: an announcement, a call that names the stream,
// or the legacy stream, with which a per-thread one synchronizes.
func (p *program) beginCapture() {
	q := p.homeQueue()
	if p.capture != nil || p.flaky || len(p.graphs) >= 2 || q.handle == driver.Legacy {
		return
	}
	c := &recording{queue: q, framework: p.dice.IntN(2), announced: !p.chance(3)}
	if a := p.newArray(q, c.framework); a != nil { // as a warm-up leaves
		p.payDebts(q, c.framework)
		p.fill(q, a)
	}
	p.logf("framework %d captures %v; announced: %t", c.framework, q, c.announced)
	if c.announced {
		p.must(p.call(nil, p.gpus[0].frameworks[c.framework].BeginCapture))
	}
	for _, a := range p.arrays {
		if a.origin == q && a.graph == nil {
			p.wait(q, a.written)
		}
	}
	p.must(q.gpu.user.BeginCapture(q.use()))
	p.capture = c
	if !c.announced && q.handle != driver.PerThread {
		p.name(c)
	}
}

func (p *program) stepInCapture() {
	c := p.capture
	if c == nil {
		return
	}
	own := choose(p, p.arrays, func(a *array) bool {
		return a.origin == c.queue && a.framework == c.framework && (a.graph == nil || a.graph == c)
	})
	switch roll := p.dice.IntN(16); {
	case roll < 3:
		p.endCapture()
	case roll == 3:
		p.logf("invalidate the capture")
		p.must(c.queue.gpu.user.Invalidate(c.queue.use()))
		c.broken = true
	case c.broken:
		if a := p.newArray(c.queue, c.framework); a != nil {
			p.drop(a)
		}
	case roll == 4:
		p.capturePinned(c)
	case own == nil, roll < 10 && (c.allocated || roll < 6):
		if a := p.newArray(c.queue, c.framework); a != nil {
			a.graph, c.allocated = c, true
			p.write(c.queue, a)
		}
	default:
		p.logf("the graph reads %v", own)
		p.name(c)
		own.graph = c
		if p.read(c.queue, own); p.chance(2) {
			c.parks = c.parks || !c.allocated
			if p.drop(own); p.chance(2) {
				p.endCapture()
			}
		}
	}
}

func (p *program) endCapture() {
	c, q := p.capture, p.capture.queue
	p.logf("end the capture")
	var err error
	if c.graph, err = q.gpu.user.EndCapture(q.use()); !c.broken {
		p.must(err)
	}
	p.capture = nil
	if c.announced {
		p.must(p.gpus[0].frameworks[c.framework].EndCapture())
	}
	if !c.broken {
		p.graphs = append(p.graphs, c)
		c.spoiled = c.parks && p.limit != 0
		p.launch(c)
		return
	}
	for _, a := range slices.Clone(p.arrays) {
		if a.graph == c {
			p.drop(a)
		}
	}
	p.machine.Drain()
}

func (p *program) launch(c *recording) {
	p.logf("replay on %v", c.queue)
	p.must(c.graph.Launch(c.queue.use()))
}

func (p *program) replay() {
	if c := choose(p, p.graphs, func(c *recording) bool { return p.eager(c.queue) && !c.spoiled }); c != nil {
		p.launch(c)
	}
}

// destroyGraph leaves its arrays as ordinary ones.
func (p *program) destroyGraph() {
	c := choose(p, p.graphs, func(c *recording) bool { return p.eager(c.queue) })
	if c == nil {
		return
	}
	p.logf("destroy the graph of %v", c.queue)
	for _, a := range p.arrays {
		if a.graph == c {
			a.graph, a.written = nil, p.mark(c.queue)
		}
	}
	p.must(c.graph.Destroy())
	p.graphs = slices.DeleteFunc(p.graphs, func(other *recording) bool { return other == c })
	p.machine.Drain() // a request cannot wait for CUDA's word that the graph has ended
}
