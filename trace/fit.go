package trace

import (
	"errors"
	"strings"

	"github.com/gpupool/gpupool/core"
)

// ReplayOn is [Replay] on a pool of its own, with a limit in bytes or 0 for none. On the host
// device it needs no memory for the blocks, unless it verifies them.
func ReplayOn(device string, limit int, t *Trace, options Options) (Result, error) {
	if onPaper(device, options) {
		return newPaper().replay(limit, t, options)
	}
	pool, err := core.Open(device, core.PoolOptions{Limit: limit})
	if err != nil {
		return Result{}, err
	}
	return replayAndClose(pool, t, options)
}

func onPaper(device string, options Options) bool {
	return strings.HasPrefix(device, "host") && !options.Verify
}

func replayAndClose(pool core.Pool, t *Trace, options Options) (Result, error) {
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
	if onPaper(device.Device, options) {
		most = paperBytes / device.PageBytes
	}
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
