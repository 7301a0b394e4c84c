package sim

import (
	"cmp"
	"fmt"
	"slices"
)

// Position is the moment at which a stream has finished a number of its operations.
type Position struct {
	stream *stream
	count  uint64
}

func (p Position) String() string { return fmt.Sprintf("operation %d of %v", p.count, p.stream) }

// reached says whether the stream has really come this far.
func (p Position) reached() bool { return p.stream.finished >= p.count }

// known says whether the host can tell.
func (p Position) known() bool { return p.stream.known >= p.count }

// clock is a vector clock: for each stream, in order of id, the last position that comes before
// some moment. It is never changed in place. Positions that the host knows come before all work
// yet to be queued, so clocks drop them, and stay short however many streams there have been.
type clock []Position

func compareStreams(a, b Position) int { return cmp.Compare(a.stream.id, b.stream.id) }

func (c clock) covers(p Position) bool {
	i, ok := slices.BinarySearchFunc(c, p, compareStreams)
	return ok && c[i].count >= p.count
}

func (c clock) join(other clock) clock {
	joined := make(clock, 0, len(c)+len(other))
	for len(c)+len(other) > 0 {
		var next Position
		switch {
		case len(other) == 0 || len(c) > 0 && c[0].stream.id < other[0].stream.id:
			next, c = c[0], c[1:]
		case len(c) == 0 || c[0].stream != other[0].stream:
			next, other = other[0], other[1:]
		default:
			next = Position{c[0].stream, max(c[0].count, other[0].count)}
			c, other = c[1:], other[1:]
		}
		if !next.known() {
			joined = append(joined, next)
		}
	}
	return joined
}

func (c clock) reached() bool {
	return !slices.ContainsFunc(c, func(p Position) bool { return !p.reached() })
}

// learn tells the host that the moment has come.
func (c clock) learn() {
	for _, p := range c {
		p.stream.known = max(p.stream.known, p.count)
		p.stream.forgetIfOver()
	}
}
