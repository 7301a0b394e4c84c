package core

import "github.com/gpupool/gpupool/core/internal/ranges"

// A buffer that is allocated with no stream has no address until its first guard, which tells whose it
// is. Were it given only clean memory, a host that runs ahead would never get back what it frees. So
// it starts with the memory of the stream that took over the last such buffer, and if the first guard
// comes from elsewhere, it trades that for memory which the guard need not wait for.

// allocateUnnamed is allocate, of device memory on the streamless lane.
func (l *lane) allocateUnnamed(bytes uint64, label string) (*allocation, error) {
	b, err := l.allocLikely(bytes, label)
	if err != nil {
		return nil, err
	}
	return newAllocation(origin{pool: l.pool, label: label, addr: b.Addr(), bytes: bytes, held: b, unnamed: true}, b.Inherited()), nil
}

func (l *lane) allocLikely(bytes uint64, label string) (holding, error) {
	p := l.pool
	if likely := p.likelyUser.Load(); likely != nil && likely.hold() {
		defer likely.leave()
		p.gates[MemoryDevice].Pass(nil)
		p.settleFrameworks()
		if h, err := likely.allocSpare(ranges.AlignUp(bytes, ranges.Unit), MemoryDevice); err == nil {
			h.bytes = bytes
			h.Inherited().RecordIfLasting() // a capture may have begun by the first guard
			likely.countLive(h, label)
			return h, nil
		}
	}
	return l.allocLive(bytes, MemoryDevice, label)
}

// meetFirstUser gives a locked allocation memory that suits the lane of its first guard. If there is none to
// spare, it keeps what it has, and the guard follows the work on that.
func (a *allocation) meetFirstUser(user *lane) {
	p := a.pool
	a.unnamed = false
	// A graph's own memory is overwritten by each launch, so it suits no buffer that was there before.
	if user.pool != p || user.outside != nil {
		user = p.streamless
	}
	if user.line == nil && a.placed.Passed() {
		return
	}
	if user.line != nil && p.likelyUser.Load() != user {
		p.likelyUser.Store(user)
	}
	var ok bool
	if a.held.Block, ok = user.cache.TakeOver(a.held.Block); !ok {
		size := ranges.AlignUp(a.bytes, ranges.Unit)
		fresh, err := user.allocSpare(size, MemoryDevice)
		if err != nil {
			p.heap.Gather(size)
			fresh, err = user.allocSpare(size, MemoryDevice)
		}
		if err != nil {
			return
		}
		p.freeLive(a.held, a.used)
		a.held.Block, a.addr = fresh.Block, fresh.Addr()
		user.countLive(a.held, a.label)
	}
	placed := a.held.Inherited()
	_ = placed.Record() // or else it covers the stream's later work too, which is safe
	a.placed, a.used = a.placed.Emptied().With(placed), a.used.Emptied().With(placed)
}
