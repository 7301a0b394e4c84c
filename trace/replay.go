package trace

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpupool/gpupool/core"
)

// Options adjusts a replay.
type Options struct {
	// Verify writes marks into every block and checks them before it is freed.
	Verify bool
	// RunAhead leaves out the wait for the old stream at each change of stream.
	RunAhead bool
	// Progress, if set, is called now and then with the number of events replayed.
	Progress func(events int)

	// played, if set, hears of each event's index and its block's address, which is 0 after a free.
	played func(event int, ptr core.Ptr)
}

// Result is what a replay cost the pool.
type Result struct {
	PeakReservedBytes int
	PageMoves         int
	// Marks is how many marks were checked. It is zero without Options.Verify.
	Marks int
}

const progressEvents = 1024

// Replay makes the trace's allocations and frees as raw blocks, on new streams of the pool, and
// then frees what is left. It resets the pool's peaks. A trace that does not fit fails with
// [core.ErrOutOfMemory], and a changed mark with [ErrCorrupt].
func Replay(pool core.Pool, t *Trace, options Options) (Result, error) {
	if err := pool.ResetPeaks(); err != nil {
		return Result{}, err
	}
	before, err := pool.Stats()
	if err != nil {
		return Result{}, err
	}
	r := replayer{pool: pool, trace: t, options: options, blocks: make([]liveBlock, len(t.Blocks))}
	runErr := r.run()
	after, statsErr := pool.Stats()
	if err := errors.Join(runErr, statsErr, r.close()); err != nil {
		return Result{}, err
	}
	result := Result{PeakReservedBytes: after.PeakReservedBytes, PageMoves: after.PageMoves - before.PageMoves}
	if r.verifier != nil {
		result.Marks = r.verifier.checked
	}
	return result, nil
}

// liveBlock is a block between its allocation and its free. Any other has a zero ptr.
type liveBlock struct {
	ptr    core.Ptr
	stream core.Stream
	marks  marks
}

type replayer struct {
	pool     core.Pool
	trace    *Trace
	options  Options
	streams  []core.Stream
	blocks   []liveBlock
	verifier *verifier // nil without Options.Verify
}

func (r *replayer) run() error {
	if err := r.open(); err != nil {
		return err
	}
	var current int32
	for i, event := range r.trace.Events {
		if r.options.Progress != nil && i%progressEvents == 0 {
			r.options.Progress(i)
		}
		if event.Stream != current && !r.options.RunAhead {
			if err := r.streams[current].Synchronize(); err != nil {
				return fmt.Errorf("%s: %w", r.trace.Place(event), err)
			}
		}
		current = event.Stream
		if err := r.play(event); err != nil {
			if errors.Is(err, ErrCorrupt) {
				return err // found late, so this event's line would mislead
			}
			return fmt.Errorf("%s: %w", r.trace.Place(event), err)
		}
		if r.options.played != nil {
			r.options.played(i, r.blocks[event.Block].ptr)
		}
	}
	return r.verifySurvivors()
}

func (r *replayer) open() (err error) {
	for range r.trace.Streams {
		stream, err := r.pool.NewStream()
		if err != nil {
			return fmt.Errorf("creating the trace's streams: %w", err)
		}
		r.streams = append(r.streams, stream)
	}
	if r.options.Verify {
		r.verifier, err = newVerifier(r.pool)
	}
	return err
}

func (r *replayer) play(event Event) (err error) {
	block, stream := &r.blocks[event.Block], r.streams[event.Stream]
	if event.Op == Free {
		if err := r.verify(block, stream); err != nil {
			return err
		}
		return r.free(block, stream)
	}
	bytes := r.trace.Blocks[event.Block].Bytes
	if block.ptr, err = r.pool.AllocRaw(bytes, stream); err != nil {
		return err
	}
	block.stream = stream
	if r.verifier != nil && bytes > 0 {
		block.marks = marks{ptr: block.ptr, bytes: bytes, line: event.Line}
		return r.verifier.write(&block.marks, stream)
	}
	return nil
}

func (r *replayer) verify(block *liveBlock, stream core.Stream) error {
	if r.verifier == nil || block.ptr == 0 {
		return nil
	}
	return r.verifier.collect(&block.marks, stream)
}

func (r *replayer) verifySurvivors() error {
	if r.verifier == nil {
		return nil
	}
	for i := range r.blocks {
		if err := r.verify(&r.blocks[i], r.blocks[i].stream); err != nil {
			return err
		}
	}
	return r.verifier.compareAll()
}

func (r *replayer) free(block *liveBlock, stream core.Stream) error {
	if block.marks.view != 0 {
		if err := block.marks.view.Close(); err != nil {
			return err
		}
	}
	ptr := block.ptr
	*block = liveBlock{}
	return r.pool.FreeRaw(ptr, stream)
}

// close gives back all that the replay holds. It reports only the first failure, since a device
// fault would repeat for every block.
func (r *replayer) close() error {
	var first error
	for i := range r.blocks {
		if block := &r.blocks[i]; block.ptr != 0 {
			first = cmp.Or(first, r.free(block, block.stream))
		}
	}
	if r.verifier != nil {
		first = cmp.Or(first, r.verifier.close())
	}
	for _, stream := range r.streams {
		first = cmp.Or(first, stream.Synchronize(), stream.Close())
	}
	return first
}
