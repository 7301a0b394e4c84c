package trace

import (
	"errors"

	"github.com/gpupool/gpupool/core"
)

// ReplayOn is [Replay] on a pool of its own, with a limit in bytes or 0 for none.
func ReplayOn(device string, limit int, t *Trace, options Options) (Result, error) {
	pool, err := core.Open(device, core.PoolOptions{Limit: limit})
	if err != nil {
		return Result{}, err
	}
	result, err := Replay(pool, t, options)
	return result, errors.Join(err, pool.Close())
}

// Fit finds the smallest limit, in whole pages, under which the trace completes on a device, and
// returns it with that replay's result. If the device itself is too small, it fails with
// [core.ErrOutOfMemory].
func Fit(device core.DeviceInfo, t *Trace, options Options) (limit int, result Result, err error) {
	// Both bounds count pages. The answer is seldom far above the live bytes, so the search
	// climbs from there in growing steps, and bisects once something fits.
	tooFew, enough := max(t.PeakLiveBytes-1, 0)/device.PageBytes, 0
	most := device.TotalBytes / device.PageBytes
	for step := 1; enough != tooFew+1; step *= 2 {
		pages := min(tooFew+step, most)
		if enough != 0 {
			pages = (tooFew + enough) / 2
		}
		tried, err := ReplayOn(device.Device, pages*device.PageBytes, t, options)
		switch {
		case err == nil:
			enough, result = pages, tried
		case errors.Is(err, core.ErrOutOfMemory) && pages < most:
			tooFew = pages
		default:
			return 0, Result{}, err
		}
	}
	return enough * device.PageBytes, result, nil
}
