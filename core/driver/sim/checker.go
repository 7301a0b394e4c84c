package sim

import "slices"

// access is a queued read or write of part of a storage.
type access struct {
	span  // offsets
	write bool
	at    Position
	what  string
}

func (a access) conflicts(other access) bool {
	return (a.write || other.write) && a.overlaps(other.span)
}

// track checks the access that the stream's last operation makes, and remembers it.
func (m *Machine) track(s *stream, ps pieces, write bool, what string) {
	for _, p := range ps {
		next := access{p.span, write, s.tail(), what}
		r, st := p.region, p.region.storage
		r.uses = slices.DeleteFunc(r.uses, func(use Position) bool { return use.stream == s || use.known() })
		r.uses = append(r.uses, next.at)

		kept := st.history[:0]
		for _, earlier := range st.history {
			if earlier.at.known() {
				continue
			}
			if earlier.overlaps(next.span) {
				ordered := s.follows(earlier.at)
				if !ordered && next.conflicts(earlier) {
					m.noteRace(p, earlier, what+", "+next.at.String())
				}
				// Whatever would race with the earlier access on these bytes races with this one.
				if write || ordered && !earlier.write {
					earlier.span = earlier.trim(next.span)
				}
			}
			if earlier.bytes > 0 {
				kept = append(kept, earlier)
			}
		}
		st.history = append(kept, next) //nolint:gocritic // kept is st.history, filtered in place.
	}
}

// checkHost checks an access that the host makes now. All later work follows it.
func (m *Machine) checkHost(ps pieces, write bool) {
	for _, p := range ps {
		for _, earlier := range p.region.storage.history {
			if !earlier.at.known() && earlier.conflicts(access{span: p.span, write: write}) {
				m.noteRace(p, earlier, "the host's access")
			}
		}
	}
}

func (m *Machine) noteRace(p piece, earlier access, later string) {
	kind := "read"
	if earlier.write {
		kind = "write"
	}
	m.note(Race, "at %#x, %s does not follow the %s by %s, %v",
		p.region.addr+max(p.addr, earlier.addr), later, kind, earlier.what, earlier.at)
}

// trim cuts an overlapping span off either end. A hole in the middle would take two spans, and
// leaving it does no harm.
func (s span) trim(cut span) span {
	switch {
	case cut.contains(s):
		return span{}
	case cut.addr <= s.addr:
		return span{cut.end(), s.end() - cut.end()}
	case cut.end() >= s.end():
		return span{s.addr, cut.addr - s.addr}
	default:
		return s
	}
}
