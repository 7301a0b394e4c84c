// Package gate lets one thread hold up the others, for a limited time.
//
// It is not a lock, because the holder may be waiting for something that only one of the others
// can bring about. Once its time is up, the first thread that wants to pass takes its turn away.
package gate

import (
	"sync/atomic"
	"time"
)

// Turn is one thread's hold on a Gate, and tells when that ends. Nil is none.
type Turn *time.Time

// Gate costs one load while it is open, as the zero Gate is.
type Gate struct{ holder atomic.Pointer[time.Time] }

// IsOpen reports whether Pass would return at once for anyone.
func (g *Gate) IsOpen() bool { return g.holder.Load() == nil }

// Pass waits while another turn than the caller's holds the gate.
func (g *Gate) Pass(own Turn) {
	const pause = 50 * time.Microsecond
	for end := g.holder.Load(); end != nil && end != own; end = g.holder.Load() {
		if time.Now().Before(*end) {
			time.Sleep(pause)
		} else {
			g.Open(end)
		}
	}
}

// Shut waits for the gate, and then holds it for at least so long, or until Open.
func (g *Gate) Shut(patience time.Duration) Turn {
	for {
		g.Pass(nil)
		if end := time.Now().Add(patience); g.holder.CompareAndSwap(nil, &end) {
			return &end
		}
	}
}

// Holds reports whether nobody else has passed since the turn began.
func (g *Gate) Holds(own Turn) bool { return own != nil && g.holder.Load() == own }

// Open ends a turn, unless it has ended.
func (g *Gate) Open(own Turn) { g.holder.CompareAndSwap(own, nil) }
