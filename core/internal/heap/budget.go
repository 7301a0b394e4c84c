package heap

import (
	"math/bits"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// A budget weighs memory against calls to the driver, which charges about the same for a page of any
// size. It counts in bytes allocated and never by the clock, so a replay decides as the run did.
//
// The heap creates pages until it holds a little more than was ever taken. Beyond that it moves idle
// ones, and allocations pay for the moves. Where a workload falls behind with that, the heap may hold more, so
// that it soon has nothing to move: all at once if it is seen to repeat itself, and otherwise bit by bit.
// A trim starts the budget afresh.
type budget struct {
	epoch
	lastPeak    uint64 // peakTaken at the last trim
	shortEpochs int    // in a row, that ended by giving back pages which had seen little use
	// cycling says that the pages which are made now are likely to be given back soon, too.
	cycling bool
}

// An epoch is the time since the last trim.
type epoch struct {
	peakTaken uint64
	turnover  uint64 // the bytes allocated
	debt      uint64 // the bytes to allocate before the moves so far are paid for

	stage  int // the highest that the debt has reached
	rhythm rhythm
}

const (
	// A move takes about 60 µs, in which a GPU writes a tenth of movePrice. To move a large page costs
	// more on paper, so that a few of them cannot go back and forth for long.
	movePrice, pricePerByte = 2 << 30, 64

	// At first the heap may hold a seventieth more than peakTaken. With less than leastHeadroom, a small
	// one would pass its few pages from class to class at every step.
	tightShare, leastHeadroom = 70, 12 << 20

	// A workload that repeats itself and owes more than littleDebt skips to a later stage.
	littleDebt, repeatingStage = 1024 * movePrice, 3

	// An epoch is short if its turnover is under so many times its peak.
	shortTurnover = 8
)

// stages say what share of its peak the heap may hold on top, from what debt on.
var stages = [...]struct{ debt, share uint64 }{
	{0, tightShare},
	{4096 * movePrice, 20},
	{5120 * movePrice, 11},
	{6144 * movePrice, 5},
	{7680 * movePrice, 2},
	{9216 * movePrice, 1},
}

func (b *budget) allocated(size, taken uint64) {
	b.turnover += size
	b.debt -= min(b.debt, size)
	if b.rhythm.follow(taken, b.turnover) && b.debt > littleDebt && b.stage < repeatingStage {
		b.stage, b.debt = repeatingStage, stages[repeatingStage].debt
	}
	b.peakTaken = max(b.peakTaken, taken)
	if b.cycling && (taken > b.lastPeak+b.lastPeak/8 || b.turnover > shortTurnover*b.lastPeak) {
		b.cycling = false
	}
}

func (e *epoch) moved(pageBytes uint64) { e.owe(movePrice + pricePerByte*pageBytes) }

// wasted is for calls that the workload is about to undo. Sixty-four overdraw the budget.
func (e *epoch) wasted() { e.owe(stages[1].debt / 64) }

func (e *epoch) owe(bytes uint64) {
	if e.debt += bytes; e.stage+1 < len(stages) && e.debt > stages[e.stage+1].debt {
		e.stage++
	}
}

func (e *epoch) overdrawn() bool { return e.stage > 0 }

// trimmed starts an epoch, with so many bytes taken and so many given back.
func (b *budget) trimmed(taken, released uint64) {
	const enoughEpochs = 2
	switch {
	case b.turnover > shortTurnover*b.peakTaken:
		b.shortEpochs = 0
	case released > 0:
		b.shortEpochs++
	default:
		return // as when a program empties its cache twice
	}
	b.lastPeak, b.epoch = b.peakTaken, epoch{peakTaken: taken}
	b.cycling = b.shortEpochs >= enoughEpochs
}

// peakWith is the most that was taken, once so many bytes are.
func (e *epoch) peakWith(taken uint64) uint64 { return max(e.peakTaken, taken) }

// allowance is what the heap may hold before it has to reuse idle pages, once so many bytes are taken.
func (e *epoch) allowance(taken uint64) uint64 {
	peak := e.peakWith(taken)
	return peak + max(peak, tightShare*leastHeadroom)/stages[e.stage].share
}

// pageBytesFor is the size of the pages to create for a request, where the heap could grow to room bytes.
// Each hole between live blocks wastes about a page. So pages are small beside the block or beside the
// whole heap, and always beside the room that is left and any limit.
func (h *Heap) pageBytesFor(q request, room uint64) uint64 {
	const pagesPerBlock, pagesPerHeap, pagesPerRoom, pagesPerLimit, giantPagesPerBlock = 32, 192, 1024, 2048, 8
	// Pages that will soon be given back cost more in calls than in waste, while there is room to spare.
	if q.highest == giant && !q.lastResort && h.budget.cycling && h.budget.lastPeak < room/2 {
		return min(ranges.AlignUp(q.size, h.granule), h.largestPage[giant])
	}
	largest := h.largestPage[q.class]
	if q.size/giantPagesPerBlock >= h.giantFrom {
		largest = h.giantFrom
	}
	bytes := min(max(q.size/pagesPerBlock, h.budget.peakWith(h.taken+q.size)/pagesPerHeap), (room-h.taken)/pagesPerRoom)
	if limit := h.most(); limit < ranges.AlignDown(h.capacity, h.granule) {
		bytes = min(bytes, limit/pagesPerLimit)
	}
	return min(max(floorPowerOfTwo(bytes), h.granule), largest)
}

func floorPowerOfTwo(n uint64) uint64 { return 1 << bits.Len64(n) >> 1 }
