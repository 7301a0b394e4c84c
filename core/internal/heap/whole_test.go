package heap

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func (r *rig) heldLittleMoreThanWasLive() {
	r.LessOrEqual(r.peakReserved(), r.peak+r.peak/10+64*mib)
}

func TestRegionsAreAllGivenBack(t *testing.T) {
	eachShape(t, func(t *testing.T, lag int, play func(*rig, func(uint64, int) Block)) {
		r := newRig(t, setting{whole: true, lag: lag})
		play(r, r.alloc)
		r.LessOrEqual(r.peakReserved(), 5*r.peak)
		r.trim()
		r.Equal(r.underLive(), r.device.used, "an idle region is left")
		r.free(slices.Collect(maps.Keys(r.live))...)
		r.trim()
		r.Zero(r.device.used)
	})
}

func TestOutgrownRegionsAreGivenBack(t *testing.T) {
	r := newRig(t, setting{whole: true})
	for size := uint64(mib); size < 2*gib; size += 3 * mib {
		r.free(r.alloc(size, 0))
		r.heldLittleMoreThanWasLive()
	}
}

func TestRegionsFollowBlocksOfVaryingSizes(t *testing.T) {
	for _, inFlight := range []int{1, 2, 8, 32} {
		r, random := newRig(t, setting{whole: true}), rand.New(rand.NewPCG(1, 1))
		var queue []Block
		for range 400 {
			if len(queue) == inFlight {
				r.free(queue[0])
				queue = queue[1:]
			}
			queue = append(queue, r.alloc(mib+random.Uint64N(200*mib), 0))
		}
		r.heldLittleMoreThanWasLive()
	}
}

func TestSurvivorDoesNotKeepAFarLargerRegion(t *testing.T) {
	for _, kept := range []uint64{kib, 3 * mib, 100 * mib} {
		r := newRig(t, setting{whole: true})
		r.free(r.alloc(4*gib, 0))
		r.alloc(kept, 0)
		r.alloc(4*gib, 0)
		r.heldLittleMoreThanWasLive()
	}
}

func TestSizesThatRepeatStopTradingRegions(t *testing.T) {
	r := newRig(t, setting{whole: true})
	step := func() {
		r.free(r.alloc(400*mib, 0))
		r.free(r.alloc(100*mib, 0), r.alloc(150*mib, 0))
	}
	for range 100 {
		step()
	}
	calls := r.device.calls
	step()
	r.Equal(calls, r.device.calls)

	r.alloc(kib, 0)
	r.alloc(10*mib, 0)
	r.trim()
	r.Less(r.device.used, uint64(200*mib), "survivors keep the largest region")
}

func TestBusyDeviceIsGivenNothingBackAndFewRegionsAreAdded(t *testing.T) {
	r := newRig(t, setting{whole: true, lag: 1})
	for size := uint64(mib); size < gib; size += mib {
		used := r.device.used
		r.free(r.alloc(size, 0))
		r.GreaterOrEqual(r.device.used, used)
	}
	r.Less(r.peakReserved(), 3*r.peak)
}

func TestGroupAtItsLimitTakesNoRegionFromAnother(t *testing.T) {
	r := newRig(t, setting{whole: true})
	r.free(r.alloc(4*gib, 0))
	r.caches[1] = r.heap.NewGroup(64*mib).NewCache(r.cache(0).line, ForNone)
	var others []Block
	for i := range 32 {
		if b := r.alloc(2*mib, 1); i%2 == 0 {
			others = append(others, b)
		}
	}
	r.free(others...)
	_, err := r.caches[1].Alloc(30*mib, 256)
	r.ErrorIs(err, ErrFull)
	r.Greater(r.device.used, uint64(4*gib))
}
