package core

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Report tells, as text for people, what is still live: a line for each label, largest first.
func (p Pool) Report() (string, error) {
	l, err := p.enter()
	if err != nil {
		return "", err
	}
	defer l.leave()
	var text strings.Builder
	fmt.Fprintln(&text, l.pool.describeTotals())
	for _, memory := range [...]Memory{MemoryDevice, MemoryPinned} {
		for _, h := range l.pool.holders(memory) {
			fmt.Fprintln(&text, " ", h)
		}
	}
	return text.String(), nil
}

func (p *pool) describeTotals() string {
	stats, limit, free := p.stats(), "none", "an unknown amount"
	if bytes := p.leastLimit(); bytes != 0 {
		limit = sized(bytes)
		if usable := sized(ranges.AlignDown(uint64(bytes), p.info.Granularity)); usable != limit {
			limit += fmt.Sprintf(" (%s in pages of %s)", usable, sized(p.info.Granularity))
		}
	}
	if bytes, err := p.device.FreeBytes(); err == nil {
		free = sized(bytes)
	}
	return fmt.Sprintf("live %s, pending %s, reserved %s, limit %s; %s has %s free",
		sized(stats.LiveBytes), sized(stats.PendingBytes), sized(stats.ReservedBytes), limit, deviceName(p.info), free)
}

func (p *pool) describePinned() string {
	stats, limit := p.stats(), "no limit but the system's"
	if p.pinnedLimit != 0 {
		limit = "pinned limit " + sized(p.pinnedLimit)
	}
	return fmt.Sprintf("live %s, staging %s of its limit %s, pinned %s, %s", sized(stats.PinnedLiveBytes),
		sized(p.staging.group.Taken()), sized(p.staging.limit), sized(stats.PinnedBytes), limit)
}

// describeUse tells a user who is out of memory what holds it.
func (p *pool) describeUse(memory Memory) string {
	const shown = 5
	totals := p.describeTotals
	if memory == MemoryPinned {
		totals = p.describePinned
	}
	text, separator := totals(), "; live memory is "
	holders := p.holders(memory)
	for _, h := range holders[:min(shown, len(holders))] {
		text, separator = text+separator+h.String(), ", "
	}
	return text
}

// A holder is the live memory of one kind under one label.
type holder struct {
	holderName
	bytes uint64
	count int
}

type holderName struct{ kind, label string }

func (h holder) String() string {
	text := fmt.Sprintf("%s in %d %s", sized(h.bytes), h.count, h.kind)
	if h.count != 1 {
		text += "s"
	}
	if h.label != "" {
		text += " " + strconv.Quote(h.label)
	}
	return text
}

// holders lists them largest first.
func (p *pool) holders(memory Memory) []holder {
	byName := map[holderName]holder{}
	add := func(kind, label string, bytes uint64) {
		if memory == MemoryPinned {
			kind = "pinned " + kind
		}
		name := holderName{kind, label}
		byName[name] = holder{name, byName[name].bytes + bytes, byName[name].count + 1}
	}
	if memory == MemoryDevice {
		p.blocks.Each(func(b rawBlock) { add("raw block", "", b.bytes) })
	}
	for _, f := range p.frameworks.load() {
		f.mu.Lock()
		if memory == MemoryDevice {
			f.blocks.Each(func(b frameworkBlock) { add(f.name+" block", "", b.bytes) })
		} else {
			f.pinned.live.Each(func(b pinnedBlock) { add(f.name+" block", "", b.bytes) })
		}
		f.mu.Unlock()
	}
	regions := map[*arena]bool{}
	arenas.each(func(_ Arena, a *arena) { regions[a] = true })
	// Closed buffers and arenas count too: what a forgotten guard or array holds is hardest to find.
	for slot := range buffers.All() {
		a := slot.Value.allocation.Load()
		if a == nil {
			continue
		}
		a.mu.Lock()
		if a.member != nil {
			regions[a.member.arena] = true
		}
		if a.pool == p && a.memory == memory && a.held.bytes > 0 && len(a.buffers) > 0 && a.buffers[0] == slot {
			add("buffer", a.label, a.bytes)
		}
		a.mu.Unlock()
	}
	for a := range regions {
		if a.pool == p && a.memory == memory {
			add("arena", a.label, uint64(a.info().CapacityBytes))
		}
	}
	return slices.SortedFunc(maps.Values(byName), func(a, b holder) int {
		return cmp.Or(cmp.Compare(b.bytes, a.bytes), cmp.Compare(a.label, b.label), cmp.Compare(a.kind, b.kind))
	})
}
