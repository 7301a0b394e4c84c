package core

import (
	"maps"
	"slices"
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Arena is a region of fixed capacity that holds buffers. Since their addresses come only from
// guards, it can be compacted and resized while they live.
type Arena Handle

// ArenaOptions are the settings of a new arena.
type ArenaOptions struct {
	// Memory is where the arena lies. The default is on the device.
	Memory Memory
	// Label names the arena and its buffers in errors.
	Label string
}

// ArenaInfo describes an arena. Sizes count in steps of 256 bytes.
type ArenaInfo struct {
	// CapacityBytes is the arena's size.
	CapacityBytes int
	// UsedBytes is what its buffers take.
	UsedBytes int
	// LargestFreeBytes is the largest buffer that would fit now.
	LargestFreeBytes int
	// Buffers is how many it holds.
	Buffers int
}

// Access is what guards on a stream may do with a buffer. Uploads, downloads, fills, copies and
// blocking guards are never restricted.
type Access int32

// The kinds of access.
const (
	// AccessReadWrite allows both.
	AccessReadWrite Access = iota
	// AccessRead refuses write guards.
	AccessRead
	// AccessWrite refuses read guards.
	AccessWrite
)

var arenas = newDirectory[Arena, arena](arenaKind)

type arena struct {
	owned
	memory Memory
	label  string

	mu     sync.Mutex
	closed bool
	// segments is one block, unless the arena had to grow around a buffer that could not move.
	segments []holding
	space    ranges.Space // over addresses
	free     ranges.Bins
	members  map[int]*member
	lastID   int
	// kept are members that were freed while a graph holds them.
	kept  []*member
	stale staleMap
}

// A member is one allocation in an arena.
type member struct {
	arena      *arena
	id         int
	buffer     Buffer
	allocation allocationRef
	span       *ranges.Range // nil if it is empty
	after      fence.Set     // once it is kept
}

// Arena returns an arena with a capacity of bytes, all of which count as live.
//
//gpupool:parent p
func (p Pool) Arena(bytes int, options ArenaOptions) (Arena, error) {
	size, err := options.Memory.sizeOf(bytes, 1)
	if err != nil {
		return 0, err
	}
	l, err := p.enter()
	if err != nil {
		return 0, err
	}
	defer l.leave()
	a := &arena{owned: owned{l.pool}, memory: options.Memory, label: options.Label, members: map[int]*member{}}
	first, err := a.newSegment(ranges.AlignUp(size, ranges.Unit))
	if err != nil {
		return 0, err
	}
	a.segments = []holding{first}
	a.reindex()
	h, err := arenas.put(a)
	if err != nil {
		a.freeSegments()
	}
	return h, err
}

// newSegment takes memory that no work is using. The caller holds the pool.
func (a *arena) newSegment(size uint64) (holding, error) {
	return a.pool.streamless.allocLive(size, a.memory, a.label)
}

func (a Arena) lock() (*arena, error) {
	drainDiscards()
	state, err := arenas.get(a)
	if err != nil {
		return nil, err
	}
	state.mu.Lock()
	if state.closed {
		state.mu.Unlock()
		return nil, arenas.refuse(a)
	}
	state.releaseKept()
	return state, nil
}

// Alloc returns a buffer in the arena, under an id that is never used again. When there is no
// room it fails at once; [Arena.Defrag] or [Arena.Resize] may make some.
//
//gpupool:optional access
//gpupool:parent a
func (a Arena) Alloc(count, elementBytes int, access Access) (Buffer, error) {
	bytes, err := byteSize(count, elementBytes)
	if err != nil {
		return 0, err
	}
	if access < AccessReadWrite || access > AccessWrite {
		return 0, fail(ErrInvalidArgument, "%d is no kind of access", access)
	}
	state, err := a.lock()
	if err != nil {
		return 0, err
	}
	m := &member{arena: state, id: state.lastID + 1}
	from := origin{pool: state.pool, memory: state.memory, access: access, label: state.label, bytes: bytes, member: m}
	var placed fence.Set
	if bytes > 0 {
		if m.span = state.take(ranges.AlignUp(bytes, ranges.Unit)); m.span == nil {
			defer state.mu.Unlock()
			info := state.describe()
			return 0, fail(ErrOutOfMemory, "the arena has no room for %s: %s of %s are used, and the largest gap is %s",
				sized(bytes), sized(info.UsedBytes), sized(info.CapacityBytes), sized(info.LargestFreeBytes))
		}
		from.addr, placed = m.span.Offset, state.stale.take(m.span.Offset, m.span.End())
	}
	state.lastID, state.members[m.id] = m.id, m
	alloc := newAllocation(from, placed...)
	m.allocation = alloc.ref()
	m.buffer, err = alloc.publish(extent{0, count, elementBytes})
	state.mu.Unlock()
	alloc.unlock()
	return m.buffer, err
}

// take overlooks no gap, as an arena cannot grow to make up for one.
func (a *arena) take(size uint64) *ranges.Range {
	for r := range a.free.AtLeast(size) {
		return a.space.Carve(r, r.Offset, size)
	}
	return nil
}

// vacate takes back the room of a member whose last buffer is gone.
func (a *arena) vacate(m *member, after fence.Set) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.members, m.id)
	if m.span != nil && after.Captured() {
		m.after = slices.Clone(after)
		a.kept = append(a.kept, m)
	} else if m.span != nil {
		a.releaseSpan(m, after)
	}
	if a.closed && len(a.members) == 0 {
		a.freeSegments()
	}
}

func (a *arena) releaseSpan(m *member, after fence.Set) {
	a.stale.mark(m.span.Offset, m.span.End(), after)
	a.space.Free(&a.free, m.span)
}

func (a *arena) releaseKept() {
	a.kept = slices.DeleteFunc(a.kept, func(m *member) bool {
		held := m.after.Captured()
		if !held {
			a.releaseSpan(m, m.after)
		}
		return !held
	})
}

func (a *arena) freeSegments() {
	after := a.stale.all()
	for _, m := range a.kept {
		after = after.Union(m.after)
	}
	for _, s := range a.segments {
		a.pool.freeLive(s, after)
	}
	a.segments = nil
}

func (a Arena) member(id int) (*member, error) {
	state, err := a.lock()
	if err != nil {
		return nil, err
	}
	defer state.mu.Unlock()
	if m := state.members[id]; m != nil {
		return m, nil
	}
	return nil, fail(ErrInvalidArgument, "the arena has no buffer with id %d", id)
}

// Get returns the buffer with an id, which [Buffer.Info] tells.
//
//gpupool:borrowed
//gpupool:parent a
func (a Arena) Get(id int) (Buffer, error) {
	m, err := a.member(id)
	if err != nil {
		return 0, err
	}
	if buffers.Get(uint64(m.buffer)) == nil {
		return 0, fail(ErrInvalidArgument, "the arena's buffer with id %d was closed or partitioned", id)
	}
	return m.buffer, nil
}

// Free closes the buffer with an id, or all the parts that it was split into.
func (a Arena) Free(id int) error {
	m, err := a.member(id)
	if err == nil {
		m.allocation.close()
	}
	return err
}

// Close closes the arena and its buffers without waiting. The memory is freed after their guards.
//
//gpupool:destructor
func (a Arena) Close() error {
	state, err := arenas.remove(a)
	if state == nil {
		return err
	}
	state.mu.Lock()
	state.closed = true
	members := slices.SortedFunc(maps.Values(state.members), func(x, y *member) int { return x.id - y.id })
	if len(members) == 0 {
		state.freeSegments()
	}
	state.mu.Unlock()
	for _, m := range members {
		m.allocation.close()
	}
	return nil
}

// Info describes the arena.
func (a Arena) Info() (ArenaInfo, error) {
	state, err := a.lock()
	if err != nil {
		return ArenaInfo{}, err
	}
	defer state.mu.Unlock()
	return state.describe(), nil
}

func (a *arena) info() ArenaInfo {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.describe()
}

func (a *arena) describe() ArenaInfo {
	info := ArenaInfo{CapacityBytes: int(a.capacity()), Buffers: len(a.members)}
	info.UsedBytes = info.CapacityBytes - int(a.free.Bytes())
	for r := range a.free.All() {
		info.LargestFreeBytes = max(info.LargestFreeBytes, int(r.Size))
	}
	return info
}

func (a *arena) capacity() (bytes uint64) {
	for _, s := range a.segments {
		bytes += s.bytes
	}
	return bytes
}
