package heap

import "math/bits"

// A budget weighs memory against calls to the driver, which charges about the same for a page of any
// size. It counts in bytes allocated and never by the clock, so a replay decides as the run did.
//
// The heap creates pages until it holds a little more than was ever taken. Beyond that it moves idle
// ones, and allocations pay for the moves. A workload that falls too far behind with that is taken to
// repeat itself. Until the next trim, each further move then lets the heap hold more, so that it soon has
// nothing to move.
type budget struct {
	peakTaken uint64 // since the last trim
	debt      uint64 // the bytes to allocate before the moves so far are paid for

	lastPeak    uint64 // peakTaken at the last trim
	turnover    uint64 // the bytes allocated since the last trim
	shortCycles uint   // trims in a row that gave back pages which had seen little use
}

const (
	// The heap may hold these shares more than peakTaken: up to a debt of easyDebt, and at twice that.
	tightShare, roomyShare = 70, 5
	// With less, a small heap would pass its few pages from class to class at every step.
	leastHeadroom = 12 << 20
	// A move takes about 60 µs, in which a GPU writes a tenth of movePrice. To move a large page costs
	// more on paper, so that a few of them cannot go back and forth for long.
	movePrice, pricePerByte = 2 << 30, 64
	easyDebt                = 4096 * movePrice
)

func (b *budget) allocated(size, taken uint64) {
	b.peakTaken = max(b.peakTaken, taken)
	b.turnover += size
	if !b.overdrawn() {
		b.debt -= min(b.debt, size)
	}
}

func (b *budget) moved(pageBytes uint64) { b.debt += movePrice + pricePerByte*pageBytes }

// wasted is for calls that the workload is about to undo. A few dozen overdraw the budget.
func (b *budget) wasted() { b.debt += easyDebt / 64 }

func (b *budget) overdrawn() bool { return b.debt > easyDebt }

// trimmed starts afresh, with so many bytes taken and so many given back.
func (b *budget) trimmed(taken, released uint64) {
	const littleUse, mostCycles = 8, 8
	cycles := b.shortCycles
	if b.turnover > littleUse*b.peakTaken {
		cycles = 0
	} else if released > 0 {
		cycles = min(cycles+1, mostCycles)
	}
	*b = budget{peakTaken: taken, lastPeak: b.peakTaken, shortCycles: cycles}
}

// peakWith is the most that was taken, once so many bytes are.
func (b *budget) peakWith(taken uint64) uint64 { return max(b.peakTaken, taken) }

// allowance is what the heap may hold before it has to reuse idle pages, once so many bytes are taken.
func (b *budget) allowance(taken uint64) uint64 {
	peak := b.peakWith(taken)
	const steps = 64
	overdrawn := min((max(b.debt, easyDebt)-easyDebt)/(easyDebt/steps), steps)
	return peak + max(leastHeadroom, peak/tightShare, peak/roomyShare*overdrawn/steps)
}

// pageBytesFor is the size of the pages to create for a request, where the heap could grow to room bytes.
// Each hole between live blocks wastes about a page. So pages are small beside the block or beside the
// whole heap, and always beside the room that is left.
func (h *Heap) pageBytesFor(q request, room uint64) uint64 {
	const pagesPerBlock, pagesPerHeap, pagesPerRoom = 32, 192, 1024
	const giantPagesPerBlock, coarsePagesPerRoom = 8, 256
	bytes := min(max(q.size/pagesPerBlock, h.budget.peakWith(h.taken+q.size)/pagesPerHeap), (room-h.taken)/pagesPerRoom)
	// Pages that will soon be given back cost more in calls than in waste, while there is room to spare.
	coarseness := uint64(1)
	if b := &h.budget; b.shortCycles > 1 && max(b.lastPeak, h.taken+q.size) < room/2 {
		coarseness <<= 2 * (b.shortCycles - 1)
		bytes = min(max(bytes, h.granule)*coarseness, q.size/2, room/coarsePagesPerRoom)
	}
	largest := h.largestPage[q.class]
	if q.size >= h.largestPage[giant] && q.size*coarseness >= giantPagesPerBlock*h.largestPage[giant] {
		largest = h.largestPage[giant]
	}
	return min(max(floorPowerOfTwo(bytes), h.granule), largest)
}

func floorPowerOfTwo(n uint64) uint64 { return 1 << bits.Len64(n) >> 1 }
