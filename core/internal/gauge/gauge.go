// Package gauge counts a total and its exact peak across threads that rarely share a cache line.
//
// The room between the total and the peak is held as credit, spread over shares. A share that
// has credit can rise without a new peak and without telling anyone. Only when no share has
// enough does the peak rise.
package gauge

import (
	"sync"
	"sync/atomic"
)

// Gauge is the total. The zero Gauge is ready for use.
type Gauge struct {
	mu      sync.Mutex
	peak    int64
	holders []*Share // every share that may have credit
	pooled  Share    // has the credit that Read took from a crowd of shares
}

// Share is one thread's usual way into a Gauge. What one share adds, another may subtract.
type Share struct {
	credit atomic.Int64
	listed atomic.Bool
	_      [52]byte // fills the cache line
}

// Add raises the total by n.
func (g *Gauge) Add(s *Share, n int64) {
	for {
		credit := s.credit.Load()
		if credit < n {
			g.borrow(s, n)
			return
		}
		if s.credit.CompareAndSwap(credit, credit-n) {
			return
		}
	}
}

// Sub lowers the total by n.
func (g *Gauge) Sub(s *Share, n int64) {
	s.credit.Add(n)
	if !s.listed.Load() {
		g.mu.Lock()
		g.list(s)
		g.mu.Unlock()
	}
}

// Merge moves the credit of a share that will not be used again to another.
func (g *Gauge) Merge(into, from *Share) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var credit int64
	for i := len(g.holders) - 1; i >= 0; i-- {
		if g.holders[i] == from {
			credit = g.drain(i)
		}
	}
	into.credit.Add(credit)
	g.list(into)
}

// Read returns the total and its peak. Shares that have been idle since the last Read cost it nothing.
func (g *Gauge) Read() (total, peak int64) {
	const crowd = 64
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.holders) > crowd {
		g.pooled.credit.Store(g.drainAll())
		g.list(&g.pooled)
	}
	total = g.peak
	for _, s := range g.holders {
		total -= s.credit.Load()
	}
	return max(total, 0), g.peak
}

// ResetPeak lowers the peak to the total.
func (g *Gauge) ResetPeak() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.peak -= g.drainAll()
}

func (g *Gauge) drainAll() (credit int64) {
	for len(g.holders) > 0 {
		credit += g.drain(len(g.holders) - 1)
	}
	return credit
}

func (g *Gauge) borrow(s *Share, n int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	n -= s.credit.Swap(0)
	for n > 0 && len(g.holders) > 0 {
		last := len(g.holders) - 1
		lender := g.holders[last]
		n -= g.drain(last)
		if n < 0 { // the two split what is left, so that neither is soon back here
			lender.credit.Add(-n / 2)
			g.list(lender)
			n -= n / 2
		}
	}
	if n >= 0 {
		g.peak += n
		return
	}
	s.credit.Add(-n)
	g.list(s)
}

func (g *Gauge) list(s *Share) {
	if !s.listed.Swap(true) {
		g.holders = append(g.holders, s)
	}
}

// drain unlists a holder and returns its credit. A racing Sub either loses its credit to the
// swap or finds the share unlisted.
func (g *Gauge) drain(i int) int64 {
	s, last := g.holders[i], len(g.holders)-1
	g.holders[i], g.holders[last] = g.holders[last], nil
	g.holders = g.holders[:last]
	s.listed.Store(false)
	return s.credit.Swap(0)
}
