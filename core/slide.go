package core

import (
	"github.com/gpupool/gpupool/core/internal/fence"
)

const (
	// directSteps is the most copies into which a slide is cut before it goes through scratch.
	directSteps = 4
	// scratchBytes is large enough to keep the device busy, and small enough for its cache.
	scratchBytes = 16 << 20
)

// A slider moves bytes down in memory. The driver's copies must not overlap, so a slide over a
// short distance is either many small copies, or twice the traffic through a scratch block.
type slider struct {
	lane    *lane
	scratch holding
	asked   bool
}

// slide reports, with an error, whether the source has been partly overwritten.
func (s *slider) slide(to, from, size uint64) (damaged bool, err error) {
	step := size
	if to < from && from-to < size {
		step = from - to
	}
	distance := step
	viaScratch := step*directSteps < size && s.takeScratch() >= 2*step
	if viaScratch {
		step = s.scratch.bytes
	}
	for done := uint64(0); done < size; done += step {
		n, source := min(step, size-done), from+done
		if viaScratch {
			source, err = s.scratch.Addr(), s.copy(s.scratch.Addr(), source, n)
		}
		if err == nil {
			err = s.copy(to+done, source, n)
		}
		if err != nil {
			return done > distance, err
		}
	}
	return false, nil
}

// copy insists, since a slide that stops half-way cannot be undone.
func (s *slider) copy(to, from, size uint64) (err error) {
	const attempts = 3
	for range attempts {
		if err = s.lane.pool.device.Copy(to, from, size, s.lane.stream); err == nil {
			break
		}
	}
	return err
}

// takeScratch returns the size of the scratch block: the best that the pool has to spare.
func (s *slider) takeScratch() uint64 {
	if s.asked {
		return s.scratch.bytes
	}
	s.asked = true
	for _, memory := range [...]Memory{MemoryDevice, MemoryPinned} {
		for size := uint64(scratchBytes); size >= minChunk; size /= 4 {
			if b, err := s.lane.allocSpare(size, memory); err == nil {
				s.scratch = b
				return size
			}
		}
	}
	return 0
}

func (s *slider) close() {
	if s.scratch.bytes == 0 {
		return
	}
	used, _ := s.lane.line.Position() // good even so
	s.lane.pool.freeSpare(s.scratch, fence.Set{used})
}
