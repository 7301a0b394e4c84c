package sim

import (
	"errors"
	"fmt"
	"slices"
)

// Rule names a kind of mistake.
type Rule string

// A call that breaks one of these rules fails with its Violation, except for Race and InUse, which
// CUDA would not notice either.
const (
	Race                 Rule = "unordered accesses"
	InUse                Rule = "memory taken from pending work"
	Unmapped             Rule = "access to an unmapped address"
	Overlap              Rule = "overlapping copy"
	BadHandle            Rule = "destroyed or unknown handle"
	BadArgument          Rule = "bad argument"
	WrongContext         Rule = "wrong context"
	BrokenCapture        Rule = "broken capture"
	CallFromHostFunction Rule = "call from a host function"
)

// One mistake tends to cause many violations, and the first ones explain it.
const maxViolations = 32

// Violation is a call that broke a rule.
type Violation struct {
	Rule   Rule
	Call   string
	Detail string
}

func (v *Violation) Error() string { return fmt.Sprintf("%s: %s: %s", v.Call, v.Rule, v.Detail) }

func (m *Machine) report(rule Rule, format string, args ...any) error {
	v := &Violation{rule, m.call, fmt.Sprintf(format, args...)}
	if len(m.violations) < maxViolations {
		m.violations = append(m.violations, v)
	}
	return v
}

// note reports a violation that does not fail the call.
func (m *Machine) note(rule Rule, format string, args ...any) { _ = m.report(rule, format, args...) }

// Violations returns the first violations so far, oldest first.
func (m *Machine) Violations() []*Violation {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.violations)
}

// Err joins the violations into one error, which is nil if there are none.
func (m *Machine) Err() error {
	var errs []error
	for _, v := range m.Violations() {
		errs = append(errs, v)
	}
	return errors.Join(errs...)
}
