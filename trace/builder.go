package trace

import (
	"fmt"
	"math"
)

// builder makes a consistent Trace out of a file's events, whose blocks and streams go by names
// of type N.
type builder[N comparable] struct {
	trace     Trace
	live      map[N]Event // allocations; a name may come back once freed, as addresses do
	liveBytes int
	streams   map[N]int32
}

func newBuilder[N comparable]() *builder[N] {
	return &builder[N]{live: map[N]Event{}, streams: map[N]int32{}}
}

func (b *builder[N]) alloc(id, stream N, block Block, line int) error {
	if first, live := b.live[id]; live {
		return fmt.Errorf("id %.40q was allocated earlier (%s) and is still live", fmt.Sprint(id), b.trace.Place(first))
	}
	if block.Bytes > math.MaxInt-b.liveBytes {
		return fmt.Errorf("%d more bytes overflow the sum of live bytes", block.Bytes)
	}
	event, err := b.add(Event{Op: Alloc, Block: int32(len(b.trace.Blocks)), Line: int32(line)}, stream)
	if err != nil {
		return err
	}
	b.live[id] = event
	b.liveBytes += block.Bytes
	b.trace.Blocks = append(b.trace.Blocks, block)
	b.trace.PeakLiveBytes = max(b.trace.PeakLiveBytes, b.liveBytes)
	return nil
}

// free returns the event that allocated the block.
func (b *builder[N]) free(id, stream N, line int) (Event, error) {
	alloc, live := b.live[id]
	if !live {
		return alloc, fmt.Errorf("id %.40q is freed, but was never allocated or is already free", fmt.Sprint(id))
	}
	delete(b.live, id)
	b.liveBytes -= b.trace.Blocks[alloc.Block].Bytes
	_, err := b.add(Event{Op: Free, Block: alloc.Block, Line: int32(line)}, stream)
	return alloc, err
}

func (b *builder[N]) add(event Event, stream N) (Event, error) {
	index, known := b.streams[stream]
	if !known {
		if len(b.streams) == MaxStreams {
			return event, fmt.Errorf("stream %.40q is one more than the limit of %d streams", fmt.Sprint(stream), MaxStreams)
		}
		index = int32(len(b.streams))
		b.streams[stream] = index
		b.trace.Streams++
	}
	event.Stream = index
	b.trace.Events = append(b.trace.Events, event)
	return event, nil
}

// finish returns a copy, so that the trace does not keep the maps alive.
func (b *builder[N]) finish() *Trace {
	t := b.trace
	return &t
}
