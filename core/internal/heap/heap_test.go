package heap

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// eachShape runs a test on a few seeds of every shape, with streams that keep up and with streams that lag.
func eachShape(t *testing.T, test func(t *testing.T, lag int, play func(*rig, func(uint64, int) Block))) {
	for _, name := range slices.Sorted(maps.Keys(shapes)) {
		for seed := range uint64(4) {
			lag := int(seed % 2 * 500)
			t.Run(fmt.Sprintf("%s/seed %d", name, seed), func(t *testing.T) {
				test(t, lag, func(r *rig, take func(uint64, int) Block) { shapes[name](r, rand.New(rand.NewPCG(seed, 1)), take) })
			})
		}
	}
}

// pinnedAtMost is what the live blocks may keep from other use: a page at each end of each.
func (r *rig) pinnedAtMost() (bytes uint64) {
	for _, size := range r.live {
		page := uint64(16 * mib)
		if size <= maxTiny {
			page = granule
		} else if size >= 256*mib {
			page = 256 * mib
		}
		bytes += size + 2*page
	}
	return bytes
}

func TestWhatIsHeldFollowsWhatIsLive(t *testing.T) {
	eachShape(t, func(t *testing.T, lag int, play func(*rig, func(uint64, int) Block)) {
		r := newRig(t, setting{lag: lag})
		play(r, r.alloc)
		if lag == 0 || len(r.caches) == 1 { // a stream that lags keeps its memory from the others
			r.LessOrEqual(r.peakReserved(), r.peak+r.peak/4+16*mib)
		}
		r.LessOrEqual(r.device.addresses, 8*r.peak+(64+8)*gib)

		r.trim()
		r.Equal(r.underLive(), r.device.used, "an idle page is left")
		r.LessOrEqual(r.device.used, r.pinnedAtMost())

		r.free(slices.Collect(maps.Keys(r.live))...)
		r.trim()
		r.Zero(r.device.used)
		r.Zero(r.device.addresses)
	})
}

func TestWhatFitsFits(t *testing.T) {
	tight := map[string]func(room uint64, r *rig){
		"under a limit":      func(room uint64, r *rig) { r.True(r.heap.SetLimit(room)) },
		"on a full device":   func(room uint64, r *rig) { r.device.capacity = room },
		"with no figure":     func(room uint64, r *rig) { r.device.capacity, r.device.unreported = room, room },
		"short of addresses": func(room uint64, r *rig) { r.device.capacity, r.device.addressLimit = room, 4*room },
	}
	eachShape(t, func(t *testing.T, lag int, play func(*rig, func(uint64, int) Block)) {
		roomy := newRig(t, setting{})
		play(roomy, roomy.alloc)
		room := ranges.AlignUp(roomy.peak, granule) // too little for the peak, but for a perfect packing
		for _, name := range slices.Sorted(maps.Keys(tight)) {
			r := newRig(t, setting{lag: lag})
			tight[name](room, r)
			refusals := 0
			play(r, func(size uint64, stream int) Block {
				b, err := r.try(size, stream)
				if err == nil {
					return b
				}
				if refusals++; refusals%64 == 1 { // each check walks over all blocks
					r.ErrorIs(err, ErrFull)
					r.Greater(r.underLive()+ranges.AlignUp(size, granule), room, "%s, %d bytes were refused: %v", name, size, err)
				}
				return b
			})
			r.LessOrEqual(r.peakReserved(), room)
		}
	})
}

// Or a replay would not give what the run gave.
func TestNoChoiceDependsOnWhereTheSystemPutsSegments(t *testing.T) {
	eachShape(t, func(t *testing.T, lag int, play func(*rig, func(uint64, int) Block)) {
		up, down := newRig(t, setting{lag: lag}), newRig(t, setting{lag: lag})
		down.device.descending = true
		play(up, up.alloc)
		play(down, down.alloc)
		up.Equal(up.heap.held, down.heap.held)
	})
}

func TestLargestIsAlwaysMet(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		r := newRig(t, setting{limit: 16 * mib << random.IntN(3)})
		var blocks []Block
		for range 8 {
			if b, err := r.try((1+random.Uint64N(20))*mib/2, 0); err == nil {
				blocks = append(blocks, b)
			}
			if random.IntN(2) == 0 {
				r.free(blocks[random.IntN(len(blocks))])
			}
		}
		if largest := r.group.Largest(NoLimit); largest > 0 {
			r.alloc(largest, 1)
		}
	}
}

func TestHostThatIsFarAheadChangesSizesWithoutDoubling(t *testing.T) {
	r := newRig(t, setting{lag: 1 << 30})
	for _, size := range []uint64{4 * gib, 40 * mib, 3 * mib, 512 * kib} {
		for range 4 * gib / size {
			r.alloc(size, 0)
		}
		r.free(slices.Collect(maps.Keys(r.live))...)
	}
	r.Less(r.peakReserved(), r.peak+r.peak/8)
}

func TestTinySurvivorKeepsNoGiantPageOfAStreamThatLags(t *testing.T) {
	for _, whole := range []bool{false, true} {
		r := newRig(t, setting{lag: 1000, whole: whole})
		r.free(r.alloc(8*gib, 0))
		r.free(r.alloc(8*gib, 1))
		r.alloc(kib, 0)
		r.trim()
		r.LessOrEqual(r.device.used, uint64(16*mib))
	}
}

func TestOnlyEvenReturnsToOnePeakAreARhythm(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for name, c := range map[string]struct {
		jitter, growth uint64
		repeats        bool
	}{"even": {1, 0, true}, "uneven": {100 * gib, 0, false}, "growing": {1, 3 * mib, false}} {
		var r rhythm
		now, peak, repeats := uint64(0), uint64(gib), false
		for range 200 {
			now, peak = now+50*gib+random.Uint64N(c.jitter), peak+c.growth
			r.follow(0, now)
			repeats = r.follow(peak, now) || repeats
		}
		if repeats != c.repeats {
			t.Errorf("%s: repeats is %t", name, repeats)
		}
	}
}

func TestSmallHeapThatRepeatsStopsMovingPages(t *testing.T) {
	r := newRig(t, setting{})
	round := func() {
		random, slots := rand.New(rand.NewPCG(1, 1)), make([]Block, 30)
		for range 200 {
			i := random.IntN(len(slots))
			r.free(slots[i])
			slots[i] = r.alloc(2*mib+random.Uint64N(28*mib), 0)
		}
		r.free(slots...)
	}
	for range 100 {
		round()
	}
	moves := r.heap.held.Moves
	round()
	r.Equal(moves, r.heap.held.Moves)
}

func TestSmallSurvivorsKeepNoLargePages(t *testing.T) {
	for _, kept := range []uint64{256, 64 * kib, mib, 1100 * kib, 2 * mib, 3 * mib, 5 * mib, maxMiddling} {
		for _, reused := range []bool{false, true} {
			r := newRig(t, setting{})
			if reused {
				r.free(r.alloc(16*gib, 0))
			}
			var temporaries []Block
			for range 200 {
				temporaries = append(temporaries, r.alloc(32*mib, 0))
				r.alloc(kept, 0)
			}
			r.free(temporaries...)
			r.trim()
			r.LessOrEqual(r.device.used, r.bytes+8*mib, "%d bytes each, reusing memory %t", kept, reused)
		}
	}
}

func TestSurvivorAmongItsLikeKeepsOnlyItsOwnSmallPages(t *testing.T) {
	for _, size := range []uint64{64 * kib, 2 * mib} {
		r := newRig(t, setting{})
		r.free(r.alloc(8*gib, 0))
		var others []Block
		for i := range gib / size {
			if b := r.alloc(size, 0); i%(32*mib/size) != 0 {
				others = append(others, b)
			}
		}
		r.free(others...)
		r.trim()
		r.LessOrEqual(r.device.used, uint64(len(r.live))*granule)
	}
}

// coarseToFine runs a net on an image at four scales. With no spare memory, it has to move pages every time.
func coarseToFine(r *rig) {
	state := r.alloc(15*mib, 0)
	for _, unit := range []uint64{6, 24, 95, 380} {
		unit = unit*mib + 8*kib
		for range 5 {
			whole, padded, sensed := r.alloc(unit, 0), r.alloc(unit+2*mib, 0), r.alloc(unit, 0)
			r.free(padded, state)
			joined := r.alloc(2*unit, 0)
			r.free(sensed)
			first := r.alloc(4*unit, 0)
			r.free(joined)
			second := r.alloc(4*unit, 0)
			r.free(first)
			state = r.alloc(unit*13/16, 0)
			r.free(second, whole)
		}
	}
	r.free(state)
}

func TestWorkloadThatRepeatsStopsMovingPages(t *testing.T) {
	r := newRig(t, setting{lag: 100})
	moves := func(rounds int) uint64 {
		before := r.heap.held.Moves
		for range rounds {
			coarseToFine(r)
		}
		return r.heap.held.Moves - before
	}
	moves(2)
	r.Positive(moves(1))
	r.Less(r.peakReserved(), r.peak+r.peak/16)
	moves(5)
	r.Zero(moves(4))
	r.LessOrEqual(r.peakReserved(), r.peak+r.peak/4)
}

func TestFrameworkStreamsThatTakeTurnsComeToMoveFewPages(t *testing.T) {
	const streams, requests = 4, 100
	r := newRig(t, setting{lag: 1, framework: true})
	movesIn := func(rounds int) uint64 {
		before := r.heap.held.Moves
		for range rounds {
			random := rand.New(rand.NewPCG(1, 1))
			for request := range requests {
				unit, stream := mib+random.Uint64N(40*mib), request%streams
				slots := make([]Block, 8)
				for range 100 {
					i := random.IntN(len(slots))
					r.free(slots[i])
					slots[i] = r.alloc(unit<<random.IntN(3), stream)
				}
				r.free(slots...)
			}
		}
		return r.heap.held.Moves - before
	}
	first := movesIn(1)
	movesIn(30)
	r.Less(movesIn(1), first/5)
	r.LessOrEqual(r.peakReserved(), streams*r.peak)
}

func TestPagesGrowWhereEachStepIsTrimmed(t *testing.T) {
	for size, mostCalls := range map[uint64]int{4 * gib: 4 * 4, 512 * mib: 4, 64 * mib: 4} {
		r := newRig(t, setting{})
		var calls int
		for range 5 {
			calls = r.device.calls
			for range 6 {
				r.alloc(size, 0)
			}
			r.free(slices.Collect(maps.Keys(r.live))...)
			r.trim()
		}
		r.LessOrEqual(r.device.calls-calls, 6*mostCalls, "blocks of %d MiB", size/mib)
	}
}

func TestPagesAreSmallAgainOnceTrimsStop(t *testing.T) {
	r := newRig(t, setting{})
	for range 5 {
		r.free(r.alloc(gib, 0))
		r.trim()
	}
	var others []Block
	for i := range 400 {
		if b := r.alloc(100*mib, 0); i%2 == 0 {
			others = append(others, b)
		}
	}
	r.free(others...)
	for range 200 {
		r.alloc(10*mib, 0)
	}
	r.trim()
	r.Less(r.device.used, r.bytes+r.bytes/5)
}

func TestGroupsShareNoPageAndPassMemoryThroughTheDriver(t *testing.T) {
	r := newRig(t, setting{limit: 64 * mib})
	r.caches[1] = r.heap.NewGroup(48*mib).NewCache(r.cache(0).line, ForTinyBlocks)
	mine, theirs := r.alloc(kib, 0), r.alloc(kib, 1)
	r.EqualValues(2*granule, r.underLive())
	r.free(mine, theirs, r.alloc(60*mib, 0))

	r.alloc(48*mib, 1)
	_, err := r.try(kib, 1)
	r.ErrorIs(err, ErrFull, "the group has passed its own limit")
	r.alloc(16*mib, 0)
}

func TestRefusedAddressesAreNamed(t *testing.T) {
	r := newRig(t, setting{})
	r.device.addressLimit = gib
	r.free(r.alloc(600*mib, 0))
	r.alloc(gib, 0)
	_, err := r.try(kib, 0)
	r.ErrorIs(err, ErrNoAddresses)
}

// A request that waits for memory watches Progress, so it must move with each free, and not with where free memory lies.
func TestProgressFollowsBlocks(t *testing.T) {
	r := newRig(t, setting{})
	c := r.group.NewCache(nil, ForTinyBlocks)
	for _, size := range []uint64{kib, 8 * mib} {
		idle := r.heap.Progress()
		atOnce, err := c.Alloc(size, 512)
		r.NoError(err)
		throughLimbo, err := c.Alloc(size, 512)
		r.NoError(err)
		r.Equal(2*size, r.heap.Progress().lent)
		r.heap.Free(atOnce, nil)
		r.Equal(size, r.heap.Progress().lent)
		r.heap.FreeAfter(throughLimbo, 0, fence.Set{})
		r.Equal(idle, r.heap.Progress())
		r.heap.Gather(size)
		r.Equal(idle, r.heap.Progress())
	}
}
