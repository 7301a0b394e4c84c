// Package core is gpupool: a pool that owns GPU memory and the order in which streams touch it.
//
// # Words
//
//   - A [Pool] is the memory of one device in one context. Any thread may use it.
//   - A [Stream] is an ordered queue of device work: the pool's own, or a caller's (foreign).
//     A lasting stream is known to outlive its use here.
//   - A [Fence] is a point in a stream's order.
//   - A block is raw memory, allocated and freed in stream order.
//   - A [Buffer] is a typed range that knows its last write and the reads since.
//   - A [Guard] is permission to read or write buffers, and the only source of their addresses.
//   - A [Transaction] is an open claim on staging memory.
//   - A [Framework] stands in for another library's allocator, and frees by that one's rule.
//   - A [Scope] holds temporaries; an [Arena] is a region that can be compacted and resized.
//
// Each of these is a handle: a value that may be copied freely, and that gets an [Error] once
// what it names is closed.
//
// # Allocating
//
//  1. The stream's handle leads to its lane: the timeline and the cache of the stream as it is
//     now, inside a capture or outside (lane.go).
//  2. The cache carves the block from memory that this stream freed, or that is idle everywhere.
//     Failing that the heap maps pages, new or idle ones (internal/heap).
//  3. At the limit, the ladder makes room (ladder.go).
//
// # Guarding
//
//  1. Each buffer is claimed, which fails on a conflict, and its fences are collected (access.go).
//  2. The stream, or the host, waits for them. No lock is held.
//  3. Release records one fence, which takes the place of those that were waited for.
//
// # Freeing
//
// Memory goes back with the fences of its last uses. If all are on the stream that allocated it,
// that stream may have it again at once; otherwise it waits until they have passed.
//
// Nobody tells of all uses of a framework's block. It goes back with a fence on the whole context,
// which every stream but its own waits for (framework_blocks.go). A framework does tell of the uses of
// its pinned blocks, which go back with the fences of those alone (framework_pinned.go).
//
// # Locks
//
// In order: discards; a transaction, scope or arena; an allocation; the pool; staging, or a
// framework; then those of internal/heap and internal/fence. No wait holds any.
package core
