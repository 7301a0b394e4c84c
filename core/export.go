package core

import (
	"slices"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
)

// Export holds a guard's claim for another library's array, until that array is dropped. The
// buffer stays guarded until the guard is released and all its exports are closed.
type Export Handle

var exports = newDirectory[Export, export](exportKind)

type export struct {
	access *access
	onHost bool
	// elsewhere says that the array was not handed to the guard's own stream.
	elsewhere bool
}

// Export extends the guard to an array on the device. Consumer is the CUstream that will use the
// array, which is made to wait for the guard's; zero is none. It must be of the buffer's context
// or the guard's. Handles 1 and 2 stand for those streams of both.
//
// Nothing tells which streams an array has been used on. So unless the consumer is the guard's
// own stream and the export ends before the release, the buffer's next use follows all work in
// those contexts, by a context-wide event. Before CUDA 12.5 there is none, and that use blocks the host.
//
//gpupool:optional consumer
//gpupool:parent g
func (g Guard) Export(consumer uintptr) (Export, error) {
	state, err := g.share()
	if err != nil {
		return 0, err
	}
	waiter := driver.Stream(consumer)
	crosses := slices.ContainsFunc(state.claims, func(c claim) bool { return c.other != nil })
	e := &export{access: state, elsewhere: waiter == 0 || waiter != state.lane.stream || waiter == driver.Legacy && crosses}
	if e.elsewhere && waiter != 0 {
		err = state.handTo(waiter)
	}
	return e.publish(err)
}

// pools yields those of the access's buffers, and then its own. Some may come twice.
func (g *access) pools(yield func(*pool) bool) {
	for _, c := range g.claims {
		if !yield(c.allocation.pool) {
			return
		}
	}
	yield(g.lane.pool)
}

// handTo orders a consumer after the access, in each of its contexts that has such a stream.
func (g *access) handTo(waiter driver.Stream) error {
	l := g.lane
	if !l.pool.info.ForeignStreams && l.line == nil {
		return nil
	}
	if err := l.pool.refuseForeign(); err != nil {
		return err
	}
	served := make([]uintptr, 0, 2)
	for p := range g.pools {
		context, err := p.device.StreamContext(waiter)
		if err == nil && context == p.info.Context && !slices.Contains(served, context) {
			if served = append(served, context); l.line != nil {
				err = l.holdBack(waiter, p)
			}
		}
		if err != nil {
			return err
		}
	}
	if len(served) == 0 {
		return fail(ErrInvalidArgument, "stream %#x belongs to another context than the buffer's or the guard's", uintptr(waiter))
	}
	return nil
}

// holdBack makes a stream of home's context, which the pool does not keep, wait for the lane's.
func (l *lane) holdBack(waiter driver.Stream, home *pool) error {
	capture, err := home.device.Capture(waiter)
	if err != nil {
		return err
	}
	c, err := l.base().inCapture()
	if c != nil {
		defer c.leave()
		l = c
	}
	if err != nil {
		return err
	}
	if capture != l.capture() {
		return fail(ErrCapture, "a guard and its array's stream must be of the same graph capture, or both of none")
	}
	f, err := l.line.Record()
	if err != nil {
		return err
	}
	return f.HoldBack(home.device, waiter)
}

// ExportToHost extends a blocking guard to an array that only the host uses.
//
//gpupool:parent g
func (g Guard) ExportToHost() (Export, error) {
	state, err := g.share()
	if err != nil {
		return 0, err
	}
	if state.lane.line != nil {
		err = fail(ErrInvalidArgument, "only a blocking guard has waited for the device, so only that can be exported to the host")
	}
	return (&export{access: state, onHost: true}).publish(err)
}

// share counts one more export of the guard.
func (g Guard) share() (*access, error) {
	state, err := lock(accesses, g)
	if err == nil {
		state.exports++
		state.Unlock()
	}
	return state, err
}

func (e *export) publish(err error) (h Export, _ error) {
	if err == nil {
		h, err = exports.put(e)
	}
	if err != nil {
		e.onHost = true // nothing has used it
		e.close()
	}
	return h, classify(err)
}

// Close tells that the array has been dropped. It calls no driver, but a deleter that may run at
// any time should discard the handle.
//
//gpupool:destructor
func (e Export) Close() error {
	state, err := exports.remove(e)
	if state != nil {
		state.close()
	}
	return err
}

func (e *export) close() {
	g := e.access
	g.Lock()
	if !e.onHost && (g.released || e.elsewhere) {
		for p := range g.pools {
			anywhere := p.timelines.Context().Next()
			anywhere.Owe()
			g.late = g.late.With(anywhere)
		}
	}
	g.exports--
	last := g.released && g.exports == 0
	g.Unlock()
	if last {
		g.settle(g.late)
	}
}

// conclude gives up the claims, or leaves that to the last export.
func (g *access) conclude(after fence.Set) {
	g.Lock()
	g.released = g.exports > 0
	if g.released || len(g.late) > 0 {
		g.late = g.late.Union(after)
		after = g.late
	}
	deferred := g.released
	g.Unlock()
	if !deferred {
		g.settle(after)
	}
}
