package sim

import (
	"math/rand/v2"
	"reflect"
	"runtime"
	"slices"
	"sync"
)

// eagernesses are the chances, one for each machine, that one more operation runs before a call.
var eagernesses = [...]float64{0.02, 0.2, 0.5, 0.9}

// maxBacklog bounds the memory of a run in which the host never waits.
const maxBacklog = 1 << 14

type scheduler struct {
	random    *rand.Rand
	eagerness float64
	busy      []*stream // those with queued operations
	backlog   int
	// changed wakes callers who wait for a stall to end or a host function to return.
	changed              sync.Cond
	hostFunctionsRunning int
}

// operation is one step of a stream. The zero value does nothing.
type operation struct {
	// after must be reached first. A host function also passes it on to the host.
	after   clock
	stalled *bool
	device  func()
	host    func()
	// destructor marks a host function that runs even after a fault.
	destructor bool
}

func (m *Machine) push(s *stream, op operation) {
	if len(s.queue) == 0 {
		m.busy = append(m.busy, s)
	}
	s.queue = append(s.queue, op)
	s.queued++
	m.backlog++
}

func (s *stream) runnable() bool {
	if len(s.queue) == 0 || s.inHostFunction {
		return false
	}
	op := &s.queue[0]
	return s.context.faulted || (op.stalled == nil || !*op.stalled) && op.after.reached()
}

func (m *Machine) runHead(s *stream) {
	switch op := s.queue[0]; {
	case m.health(s.context) != nil && !op.destructor:
	case op.device != nil:
		op.device()
	case op.host != nil:
		op.after.learn()
		m.runHostFunction(s, op.host)
	}
	s.queue[0] = operation{}
	s.queue = s.queue[1:]
	s.finished++
	m.backlog--
	if len(s.queue) == 0 {
		i := slices.Index(m.busy, s)
		m.busy = slices.Delete(m.busy, i, i+1)
	}
	m.changed.Broadcast()
}

// runHostFunction lets go of the lock, so that a forbidden call from fn is reported, not stuck.
//
//go:noinline
func (m *Machine) runHostFunction(s *stream, fn func()) {
	call := m.call
	s.inHostFunction = true
	m.hostFunctionsRunning++
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		m.hostFunctionsRunning--
		s.inHostFunction = false
		m.call = call
	}()
	fn()
}

// inHostFunction searches the stack, since other goroutines may call while a host function runs.
func inHostFunction() bool {
	marker := reflect.ValueOf((*Machine).runHostFunction).Pointer()
	var callers [256]uintptr
	return slices.ContainsFunc(callers[:runtime.Callers(0, callers[:])], func(pc uintptr) bool {
		return runtime.FuncForPC(pc-1).Entry() == marker
	})
}

// stepAmong runs one operation of a random candidate, and says whether any could run. Candidates
// may be nil.
func (m *Machine) stepAmong(count int, candidate func(i int) *stream) bool {
	if count == 0 {
		return false
	}
	first := m.random.IntN(count)
	for i := range count {
		if s := candidate((first + i) % count); s != nil && s.runnable() {
			m.runHead(s)
			return true
		}
	}
	return false
}

func (m *Machine) step() bool {
	return m.stepAmong(len(m.busy), func(i int) *stream { return m.busy[i] })
}

// stepToward runs only what the goal needs, and leaves other work as late as it can be.
func (m *Machine) stepToward(goal clock) bool {
	return m.stepAmong(len(goal), func(i int) *stream {
		if goal[i].reached() {
			return nil
		}
		return goal[i].stream
	})
}

// drift is the progress that the devices make by themselves between two calls.
func (m *Machine) drift() {
	for m.backlog > maxBacklog || m.random.Float64() < m.eagerness {
		if !m.step() {
			return
		}
	}
}

// await blocks a caller in context c until the goal is reached.
func (m *Machine) await(c *context, goal clock) error {
	for m.health(c) == nil && !goal.reached() {
		if !m.stepToward(goal) {
			m.changed.Wait()
		}
	}
	if err := m.health(c); err != nil {
		return err
	}
	goal.learn()
	return nil
}

// Drain runs all work that no stall holds back. The host learns nothing from it, except through
// the host functions that run.
func (m *Machine) Drain() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for progress := true; progress; {
		progress = m.step()
	}
}
