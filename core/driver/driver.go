// Package driver is the one interface between gpupool and a device.
//
// A driver is thin and trusts its caller: package core validates. In return a driver hides
// everything that is per thread. Any goroutine may call any method, whatever context is current
// and whatever is being captured, and finds its thread as it left it. The calls on the paths of
// guards and transfers make no Go heap allocation.
package driver

import "errors"

// The driver's own handles. Zero is never a valid Event, Page, Module or Function.
type (
	Stream   uintptr
	Event    uintptr
	Page     uint64
	Module   uintptr
	Function uintptr
)

// The streams that exist without being created. Handle 0 also means Legacy.
const (
	Legacy    Stream = 1
	PerThread Stream = 2
)

// The failures that callers tell apart, with errors.Is.
var (
	ErrOutOfMemory = errors.New("the device is out of memory")
	ErrUnsupported = errors.New("not supported")
	// ErrNoDevice means that no driver is installed, or that it reports no device at all.
	ErrNoDevice = errors.New("no device")
	// ErrCapturing means that a graph capture rules the call out for now. The capture is unharmed.
	ErrCapturing = errors.New("a graph capture is under way")
	// ErrShutdown means that the process is exiting and the driver has let go of everything.
	ErrShutdown = errors.New("the driver is shutting down")
)

// Info describes a device.
type Info struct {
	Driver  string // "cuda", "host" or "sim"
	Ordinal int
	Name    string
	// Context tells apart the contexts of one driver. Streams belong to exactly one.
	Context    uintptr
	TotalBytes uint64
	// Granularity divides every page size and mapped address. It is a power of two.
	Granularity uint64
	// VirtualMemory says whether the device has addresses apart from pages. Without it, Reserve,
	// CreatePage and Map fail with ErrUnsupported, and all its memory comes from AllocWhole.
	VirtualMemory bool
	// ContextEvents says whether the device has RecordContext. CUDA has it from 12.5.
	ContextEvents bool
	// ForeignStreams says whether callers can have streams that the pool did not make.
	ForeignStreams bool
	// AskCapture and AskID are the addresses of C functions like cuStreamIsCapturing and
	// cuStreamGetId, or zero.
	AskCapture, AskID uintptr
}

// Device is one device in one context. Devices of the same driver can wait on each other's
// events and copy from each other's memory.
type Device interface {
	Memory
	Streams
	Events
	Work
	Kernels

	Info() Info
	// Fault returns the sticky error that an earlier call met, if any. It is one atomic load.
	Fault() error
	// Close lets go of the context. The caller has already destroyed what it created.
	Close() error
}

// Memory manages addresses and the pages behind them. No call waits for queued work, except
// FreeWhole and FreePinned, which may wait for all of it; unmapping or freeing memory that is in use
// is the caller's fault.
type Memory interface {
	// FreeBytes may be too low. Only ErrOutOfMemory from CreatePage or AllocWhole means "full".
	FreeBytes() (uint64, error)
	Reserve(bytes, align uint64) (addr uint64, err error)
	Unreserve(addr, bytes uint64) error
	CreatePage(bytes uint64) (Page, error)
	ReleasePage(Page) error
	// Map makes a whole page readable and writable at addr, or changes nothing. A page may be
	// mapped at several addresses at once.
	Map(addr, bytes uint64, page Page) error
	// Unmap undoes one Map.
	Unmap(addr, bytes uint64) error
	// AllocWhole returns device memory, aligned to 512 bytes, that cannot be remapped. Other contexts
	// reach it by copies only. It may wait as FreeWhole does, but only on hardware that both lacks
	// virtual memory and has more room than FreeBytes says.
	AllocWhole(bytes uint64) (addr uint64, err error)
	FreeWhole(addr uint64) error
	// AllocPinned returns memory, aligned to 4 KiB, that the host and every device of the driver
	// reach at the same address.
	AllocPinned(bytes uint64) (addr uint64, err error)
	FreePinned(addr uint64) error
}

// Streams manages queues of work.
type Streams interface {
	// CreateStream returns a stream that does not synchronize with Legacy.
	CreateStream() (Stream, error)
	// DestroyStream returns at once. Queued work still runs, and the handle may be reused.
	DestroyStream(Stream) error
	// SynchronizeStream blocks until the stream is idle. It must not be capturing.
	SynchronizeStream(Stream) error
	// StreamID is never the same for two streams of a process. It must not be capturing.
	StreamID(Stream) (uint64, error)
	// StreamContext returns the Info.Context that the stream belongs to. It may be capturing.
	StreamContext(Stream) (uintptr, error)
	// Capture returns the id of the capture that the stream is part of, or 0. For Legacy it fails
	// with ErrCapturing while a stream that synchronizes with it is capturing.
	Capture(Stream) (id uint64, err error)
	// OnGraphEnd calls done, on any thread, once the graph that the stream is capturing into has
	// been destroyed with all its copies, and their launches have finished. done calls no driver.
	OnGraphEnd(s Stream, done func()) error
}

// Events marks points in streams. A wait takes the event as it is at the call, so the event may
// be recorded again or destroyed at once. An event that was never recorded has passed.
type Events interface {
	CreateEvent() (Event, error)
	DestroyEvent(Event) error
	Record(Event, Stream) error
	// RecordContext covers all work queued so far, on destroyed streams too. It breaks any
	// capture in the context. Without Info.ContextEvents it fails with ErrUnsupported.
	RecordContext(Event) error
	// SynchronizeContext blocks the host until all that RecordContext would cover has finished, and
	// breaks captures as that does.
	SynchronizeContext() error
	Passed(Event) (bool, error)
	// SynchronizeEvent blocks the host.
	SynchronizeEvent(Event) error
	// Wait holds back the stream's later work. It does not block the host.
	Wait(Stream, Event) error
}

// Work queues operations on a stream. Addresses are device or pinned memory, never Go memory.
type Work interface {
	// Copy needs ranges that do not overlap.
	Copy(dst, src, bytes uint64, s Stream) error
	// CopyFromHost copies from ordinary memory, in stream order. It may wait for the stream, which
	// must not be capturing, and for nothing else. On return src is the caller's again.
	CopyFromHost(dst uint64, src []byte, s Stream) error
	// CopyToHost is the counterpart of CopyFromHost. On return the data has arrived.
	CopyToHost(dst []byte, src uint64, s Stream) error
	// Fill repeats the low width bytes of pattern count times. The width is 1, 2 or 4, and
	// divides dst.
	Fill(dst uint64, pattern uint32, width, count uint64, s Stream) error
	// Enqueue runs fn in stream order. fn calls no driver, and is skipped after a fault. The
	// stream must not be capturing.
	Enqueue(s Stream, fn func()) error
}

// Kernels loads and launches device code. A driver without any fails with ErrUnsupported.
type Kernels interface {
	// LoadModule takes PTX or a cubin. Its error carries the compiler's log.
	LoadModule(image []byte) (Module, error)
	UnloadModule(Module) error
	// Function finds a kernel and tells where its parameters lie.
	Function(m Module, name string) (Function, []Param, error)
	// Launch copies params, laid out as Function said, before it returns.
	Launch(f Function, shape Shape, params []byte, s Stream) error
}

// Param is the place of one parameter among a kernel's parameter bytes.
type Param struct{ Offset, Bytes int }

// Shape is the geometry of a launch.
type Shape struct {
	Grid, Block [3]uint32
	SharedBytes uint32
}
