package core

import (
	"errors"
	"fmt"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Code is the kind of a failure.
type Code int32

// The kinds of failure.
const (
	// ErrInvalidArgument means that a value is out of range, or does not suit the others.
	ErrInvalidArgument Code = iota + 1
	// ErrInvalidHandle means that a handle is closed, of the wrong kind, or was never issued.
	ErrInvalidHandle
	// ErrOutOfMemory means that the request does not fit, even after making room.
	ErrOutOfMemory
	// ErrConflict means that a live guard or a buffer's access flags rule the call out.
	ErrConflict
	// ErrUnsupported means that the device or its driver cannot do this.
	ErrUnsupported
	// ErrCapture means that a graph capture rules the call out. The capture is unharmed.
	ErrCapture
	// ErrTimeout means that a wait ran out of time.
	ErrTimeout
	// ErrDevice means that the driver failed, or that there is no such device.
	ErrDevice
	// ErrForked means that the call was made in a forked child of the process that loaded the library.
	ErrForked
	// ErrInternal means a fault in gpupool itself.
	ErrInternal
)

// Error makes a Code a target for errors.Is.
//
//gpupool:go-only
func (c Code) Error() string { return fmt.Sprintf("gpupool error %d", int32(c)) }

// Error is the type of every error that this package returns.
//
//gpupool:go-only
type Error struct {
	Code    Code
	Message string
	// Hopeless marks an ErrOutOfMemory that no freeing can cure, so collecting garbage is in vain.
	Hopeless bool

	cause error
}

func (e *Error) Error() string { return e.Message }

// Is matches the error's Code.
func (e *Error) Is(target error) bool { return target == e.Code }

// Unwrap returns the driver's or the context's error, if there was one.
func (e *Error) Unwrap() error { return e.cause }

func fail(code Code, format string, args ...any) error {
	return &Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

// hopeless is an ErrOutOfMemory for a request that would not fit even if everything were freed.
func hopeless(format string, args ...any) error {
	return &Error{Code: ErrOutOfMemory, Message: fmt.Sprintf(format, args...), Hopeless: true}
}

// classify turns an error from below into an Error.
func classify(err error) error {
	if err == nil {
		return nil
	}
	return classifyFailure(err)
}

func classifyFailure(err error) error {
	if ours, ok := errors.AsType[*Error](err); ok {
		return ours
	}
	code := ErrDevice
	switch {
	case errors.Is(err, driver.ErrOutOfMemory):
		code = ErrOutOfMemory
	case errors.Is(err, driver.ErrUnsupported):
		code = ErrUnsupported
	case errors.Is(err, driver.ErrCapturing), errors.Is(err, fence.ErrHeldByGraph):
		code = ErrCapture
	}
	return &Error{Code: code, Message: err.Error(), cause: err}
}

// classifyRelease is classify for calls that let go of something. A driver that is shutting down
// has let go of everything already.
func classifyRelease(err error) error {
	if err == nil || errors.Is(err, driver.ErrShutdown) {
		return nil
	}
	return classifyFailure(err)
}

// byteSize checks a count of elements and returns its size.
func byteSize(count, elementBytes int) (uint64, error) {
	switch {
	case count < 0:
		return 0, fail(ErrInvalidArgument, "the size %d is negative, or has overflowed", count)
	case elementBytes <= 0:
		return 0, fail(ErrInvalidArgument, "an element's size must be positive, not %d", elementBytes)
	case elementBytes == 1 && count <= ranges.MaxSize: // spares raw blocks a division
	case count > ranges.MaxSize/elementBytes:
		return 0, fail(ErrInvalidArgument, "%d elements of %d bytes overflow the largest size, %s",
			count, elementBytes, sized(ranges.MaxSize))
	}
	return uint64(count * elementBytes), nil
}

// alignment checks an alignment, for which zero means the usual one.
func alignment(align, usual, most int) (uint64, error) {
	if align < 0 || align > most || align&(align-1) != 0 {
		return 0, fail(ErrInvalidArgument, "the alignment must be a power of two up to %d, not %d", most, align)
	}
	if align == 0 {
		align = usual
	}
	return uint64(align), nil
}
