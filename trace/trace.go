// Package trace reads recordings of a program's allocations and replays them on a pool.
//
// A trace is a CSV table with the columns op, id, bytes and stream, and optionally label:
//
//	# gpupool trace 1
//	op,id,bytes,stream
//	alloc,7,4096,0
//	free,7,4096,0
//
// [Read] checks everything that can be wrong with a file, so [Replay] and [Fit] fail only for
// reasons of the pool or the device.
package trace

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
	Line   int32 // in the file, from 1
}
