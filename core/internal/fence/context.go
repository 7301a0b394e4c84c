package fence

import (
	"math"

	"github.com/gpupool/gpupool/core/driver"
)

// A context-wide event breaks every graph capture in the context, and CUDA tells nobody of those. So
// the registry records one only if no capture has been announced, and none shows on a stream.

// unannounced stands in for the announcement of a capture that had none.
const unannounced = math.MaxUint64

// Announce bars context-wide events until Withdraw. Once it returns, none is being recorded.
func (r *Registry) Announce() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.announced++; r.announced == 1 {
		r.announcements++
		r.announcement.Store(r.announcements)
	}
}

// Withdraw ends one Announce. After the last, the streams that were found in a capture meanwhile
// are taken to have left it.
func (r *Registry) Withdraw() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.announced--; r.announced == 0 {
		r.announcement.Store(0)
	}
}

// recordContext records a context-wide event, or fails with driver.ErrCapturing.
func (r *Registry) recordContext(e driver.Event) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.announced > 0 {
		return driver.ErrCapturing
	}
	for _, t := range r.live.All() {
		if t.Lasting() {
			if err := t.OutsideCapture(); err != nil {
				return err
			}
		} else if t.Capturing() {
			return driver.ErrCapturing
		}
	}
	// The legacy stream tells of a capture on any stream that synchronizes with it.
	if _, err := r.device.Capture(driver.Legacy); err != nil {
		return err
	}
	return r.device.RecordContext(e)
}
