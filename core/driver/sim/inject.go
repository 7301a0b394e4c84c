package sim

import (
	"errors"
	"fmt"

	"github.com/gpupool/gpupool/core/driver"
)

// Errors to inject. driver.ErrOutOfMemory and driver.ErrShutdown serve too.
var (
	// ErrInjected fails one call, which has no effect.
	ErrInjected = errors.New("injected failure")
	// ErrFault is sticky: the context drops its queued work, and fails every later call.
	ErrFault = errors.New("injected device fault")
)

type injector struct {
	calls     map[string]int
	callCount int
	intercept func(call string) error
	shutDown  bool
}

// BusyFree names, for Calls, those of FreeWhole and FreePinned that came while the context had work left.
const BusyFree = "BusyFree"

// Calls returns how many driver calls there have been: of the named methods, or else of all.
func (m *Machine) Calls(methods ...string) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(methods) == 0 {
		return m.callCount
	}
	count := 0
	for _, method := range methods {
		count += m.calls[method]
	}
	return count
}

// Intercept fails each driver call for which decide, given the method's name, returns an error.
// After driver.ErrShutdown, every call fails with it. decide must not use the machine; nil ends
// the interception.
func (m *Machine) Intercept(decide func(method string) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.intercept = decide
}

// FailCall is an Intercept that fails the nth driver call from now, counting from 1.
func (m *Machine) FailCall(n int, err error) {
	m.Intercept(func(string) error {
		if n--; n == 0 {
			return err
		}
		return nil
	})
}

func (m *Machine) inject(call string, c *context) error {
	m.calls[call]++
	m.callCount++
	err := m.health(c)
	if err == nil && m.intercept != nil {
		if err = m.intercept(call); err != nil {
			c.faulted = errors.Is(err, ErrFault)
			m.shutDown = errors.Is(err, driver.ErrShutdown)
			m.changed.Broadcast()
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %w", call, err)
	}
	return nil
}

func (m *Machine) health(c *context) error {
	switch {
	case m.shutDown:
		return driver.ErrShutdown
	case c.faulted:
		return ErrFault
	default:
		return nil
	}
}
