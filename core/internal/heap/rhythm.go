package heap

// A rhythm tells whether a workload repeats itself: whether it has long been coming back to the same peak, at
// even intervals. Its clock is the turnover, the bytes allocated so far.
type rhythm struct {
	since    uint64 // when the peak last rose markedly
	peak     uint64 // as it was then
	returned uint64 // when the workload last came back to it
	interval uint64 // between the last two returns
	beats    int    // returns in a row at that same interval
	away     bool   // from the peak
}

// follow takes note of an allocation, and reports whether the workload repeats itself.
func (r *rhythm) follow(taken, now uint64) bool {
	const nearShare, awayShare, enoughBeats, longTurnover = 256, 8, 3, 48
	switch peak := r.peak; {
	case taken > peak+peak/nearShare:
		*r = rhythm{peak: taken, since: now, returned: now}
	case taken < peak-peak/awayShare:
		r.away = true
	case r.away && taken >= peak-peak/nearShare:
		interval := now - r.returned
		if max(interval, r.interval)-min(interval, r.interval) <= interval/nearShare {
			r.beats++
		} else {
			r.beats = 0
		}
		r.returned, r.interval, r.away = now, interval, false
		return r.beats >= enoughBeats && now-r.since > longTurnover*peak
	}
	return false
}
