package fence

import "github.com/gpupool/gpupool/core/driver"

// A context-wide event breaks every graph capture in the context, and CUDA tells nobody when one
// begins or ends. So the registry records one only if no capture has been announced, and none shows
// on a stream that it may ask.
//
// It may not ask a stream that is not lasting. When one of those is found in a capture, a stream of
// the registry's own joins that capture as its witness. The witness is given no work, and leaves the
// capture when that ends.

// Announce bars context-wide events until Withdraw. Once it returns, none is being recorded. On a
// driver without them, it blocks while another thread synchronizes the context.
func (r *Registry) Announce() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.announced++
	r.awaitSynchronizing()
}

// Withdraw ends one Announce.
func (r *Registry) Withdraw() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.announced--
}

// recordContext records a context-wide event, or fails with driver.ErrCapturing.
func (r *Registry) recordContext(e driver.Event) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.outsideAllCaptures(); err != nil {
		return err
	}
	return r.device.RecordContext(e)
}

// outsideAllCaptures fails with driver.ErrCapturing if it finds any. The caller has the lock.
func (r *Registry) outsideAllCaptures() error {
	if r.announced > 0 {
		return driver.ErrCapturing
	}
	for _, t := range r.live.All() {
		if t.Lasting() {
			if err := t.OutsideCapture(); err != nil {
				return err
			}
		} else if witness := t.witness.Load(); witness != 0 {
			if err := r.outsideCapture(driver.Stream(witness)); err != nil {
				return err
			}
		}
	}
	// The legacy stream tells of a capture on any stream that synchronizes with it.
	return r.outsideCapture(driver.Legacy)
}

func (r *Registry) outsideCapture(s driver.Stream) error {
	id, err := r.device.Capture(s)
	if id != 0 {
		return driver.ErrCapturing
	}
	return err
}

// Witness gives a captured timeline a witness, if its stream is not lasting. The caller vouches that
// the stream is in the capture.
func (t *Timeline) Witness() error {
	if t.outside.Lasting() {
		return nil
	}
	device := t.registry.device
	witness, err := device.CreateStream()
	if err != nil {
		return err
	}
	t.witness.Store(uintptr(witness))
	now, err := t.Record()
	if err != nil {
		return err
	}
	return now.HoldBack(device, witness)
}

// dismissWitness is for a timeline that the registry no longer asks after.
func (t *Timeline) dismissWitness() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if witness := driver.Stream(t.witness.Swap(0)); witness != 0 && t.registry.device.DestroyStream(witness) != nil {
		_ = t.registry.device.DestroyStream(witness) // there is no later chance
	}
}

// StillCapturing reports whether a captured timeline's capture is known to be under way.
func (t *Timeline) StillCapturing() bool {
	id, _ := t.askCapture()
	return id == t.capture
}

// CaptureEnded reports whether a captured timeline's capture is over. It also says yes if the stream
// has stopped being lasting since the capture began, since nothing can then be asked.
func (t *Timeline) CaptureEnded() bool {
	id, err := t.askCapture()
	return id != t.capture && err == nil
}

// askCapture asks the witness, or the stream, under the lock that keeps that from being destroyed.
func (t *Timeline) askCapture() (id uint64, _ error) {
	t.mu.Lock()
	if witness := t.witness.Load(); witness != 0 {
		defer t.mu.Unlock()
		return t.registry.device.Capture(driver.Stream(witness))
	}
	t.mu.Unlock()
	t.outside.mu.Lock()
	defer t.outside.mu.Unlock()
	if !t.outside.Lasting() {
		return 0, nil
	}
	return t.registry.device.Capture(t.stream)
}
