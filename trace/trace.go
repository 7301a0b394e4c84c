// Package trace reads recordings of a program's allocations and replays them on a pool.
//
// A trace is a CSV table with the columns op, id, bytes and stream, and optionally label:
//
//	# gpupool trace 1
//	op,id,bytes,stream
//	alloc,7,4096,0
//	free,7,4096,0
//
// RMM's logs and PyTorch's memory snapshots are read as traces too.
//
// [Read] checks everything that can be wrong with a file, so [Replay] and [Fit] fail only for
// reasons of the pool or the device.
package trace

import "fmt"

const (
	// Version is the newest format that Read knows. A file need not state its version.
	Version = 1
	// MaxBytes bounds a trace, both as stored and once decompressed.
	MaxBytes = 256 << 20
	// MaxStreams bounds the number of different streams in a trace.
	MaxStreams = 10_000
)

// Trace is a consistent history: each block is allocated once, and then freed at most once.
type Trace struct {
	Events []Event
	// Blocks are in the order of their allocation.
	Blocks []Block
	// Streams is how many different streams the events name.
	Streams int
	// PeakLiveBytes is the largest sum of the sizes asked for and not yet freed.
	PeakLiveBytes int
	// CutShort says that the file ended in mid-write. The events are those before the cut.
	CutShort bool
	// FailedRequests ran out of memory under the original allocator. They are no events.
	FailedRequests int
	// Snapshot is nil unless the trace comes from a PyTorch memory snapshot.
	Snapshot *Snapshot
}

// Snapshot is what a PyTorch memory snapshot says of one GPU, beyond its allocations.
type Snapshot struct {
	GPU int
	// Reserved is what PyTorch's allocator held.
	Reserved Series
	// OlderBlocks were live before the history began. They are the trace's first events.
	OlderBlocks int
}

// Series is a number of bytes over time. It is zero before its first step.
type Series []Step

// Step is a series' value from one event until the next step.
type Step struct{ Event, Bytes int }

// Peak is the series' largest value.
func (s Series) Peak() (bytes int) {
	for _, step := range s {
		bytes = max(bytes, step.Bytes)
	}
	return bytes
}

// Place says where in the file an event stands.
func (t *Trace) Place(e Event) string {
	switch {
	case t.Snapshot == nil:
		return fmt.Sprintf("line %d", e.Line)
	case e.Line == 0:
		return "before the history"
	default:
		return fmt.Sprintf("entry %d", e.Line)
	}
}

// Block is one allocation. It may have no bytes.
type Block struct {
	Bytes int
	Label string
}

// Op is what an event does to its block.
type Op uint8

// The operations.
const (
	Alloc Op = iota
	Free
)

// Event is one row of a trace.
type Event struct {
	Op     Op
	Block  int32 // an index into Trace.Blocks
	Stream int32 // from 0, in order of first appearance
	Line   int32 // in the file, or the entry in a snapshot's history, from 1
}
