package fence

import (
	"slices"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/driver"
)

// Set holds at most one fence per timeline. As with append, a method that returns a Set may
// reuse the storage of its receiver.
type Set []Fence

// With adds f, and drops what is known to have passed.
func (s Set) With(f Fence) Set {
	kept := s[:0]
	for _, old := range s {
		if old.Line == f.Line {
			f.Seq = max(f.Seq, old.Seq)
		} else if !old.Passed() {
			kept = append(kept, old)
		}
	}
	if !f.Passed() {
		kept = append(kept, f)
	}
	return kept
}

// Emptied keeps only the storage.
func (s Set) Emptied() Set {
	clear(s[:cap(s)])
	return s[:0]
}

// Union adds the fences of other.
func (s Set) Union(other Set) Set {
	for _, f := range other {
		s = s.With(f)
	}
	return s
}

// Minus drops the fences that come no later than one in covered.
func (s Set) Minus(covered Set) Set {
	kept := s[:0]
next:
	for _, f := range s {
		for _, c := range covered {
			if c.Line == f.Line && c.Seq >= f.Seq {
				continue next
			}
		}
		kept = append(kept, f)
	}
	return kept
}

// Replace is Minus(covered) and then Union(with).
func (s Set) Replace(covered, with Set) Set {
	// Mostly one stream hands over to itself, or to one other.
	if len(s) == 1 && len(with) == 1 {
		old, f := s[0], with[0]
		if old.Line == f.Line && old.Seq <= f.Seq || len(covered) == 1 && covered[0] == old {
			s[0] = f
			return s
		}
	}
	return s.Minus(covered).Union(with)
}

// Passed reports whether every fence is known to have passed.
func (s Set) Passed() bool {
	for _, f := range s {
		if !f.Passed() {
			return false
		}
	}
	return true
}

// Captured reports whether a graph that is still alive holds any of the fences.
func (s Set) Captured() bool { return slices.ContainsFunc(s, Fence.Captured) }

// Laggard is a fence that holds up the set: a graph's if there is one, since nothing else need be
// asked until that has passed. It is the zero Fence if all have.
func (s Set) Laggard() (last Fence) {
	for _, f := range s {
		if !f.Passed() && !last.Captured() {
			last = f
		}
	}
	return last
}

// Wait blocks the host until every fence has passed, apart from those that graphs hold.
func (s Set) Wait() error {
	for _, f := range s {
		if !f.Captured() {
			if err := f.Wait(); err != nil {
				return err
			}
		}
	}
	return nil
}

// Fault says why one of the fences will now never pass: a sticky error, or the driver's shutdown.
func (s Set) Fault() error {
	for _, f := range s {
		if f.Passed() {
			continue
		}
		if f.Line.registry.shutDown.Load() {
			return driver.ErrShutdown
		}
		if err := f.Line.registry.device.Fault(); err != nil {
			return err
		}
	}
	return nil
}

// Round is one look at many fences, in which the driver is asked about each timeline once.
type Round uint64

var rounds atomic.Uint64

// NewRound starts a Round.
func NewRound() Round { return Round(rounds.Add(1)) }

// Passed reports whether f has passed. A fence that the driver cannot answer for has not: its
// memory stays out of use, and whoever waits for it gets the error.
func (r Round) Passed(f Fence) bool {
	if !f.Passed() && !f.Captured() {
		f.Line.catchUp(r, f.Seq)
	}
	return f.Passed()
}

// AllPassed reports whether every fence of s has passed.
func (r Round) AllPassed(s Set) bool {
	if s.Captured() {
		return false // and nothing is recorded in vain
	}
	passed := true
	for _, f := range s {
		passed = r.Passed(f) && passed
	}
	return passed
}
