package driver

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
)

// ErrVirtualMemoryOff is the ErrUnsupported of a device that was opened under VirtualMemoryOff.
var ErrVirtualMemoryOff = fmt.Errorf("GPUPOOL_VIRTUAL_MEMORY=0 has switched off virtual memory management: %w", ErrUnsupported)

// VirtualMemoryOff says whether GPUPOOL_VIRTUAL_MEMORY=0 asks the drivers to open devices as if
// they had no virtual memory.
func VirtualMemoryOff() bool { return os.Getenv("GPUPOOL_VIRTUAL_MEMORY") == "0" }

// ContextEventsVersion is CUDA 12.5, which brought the context-wide event.
const ContextEventsVersion = 12050

// ErrNoContextEvents is the ErrUnsupported of RecordContext.
var ErrNoContextEvents = fmt.Errorf("a context-wide event needs CUDA 12.5: %w", ErrUnsupported)

// NewestCUDAVersion is the version that GPUPOOL_CUDA_VERSION holds the drivers to, as CUDA numbers
// them: 12020 for 12.2. With no such setting it is above all versions.
func NewestCUDAVersion() (int32, error) {
	setting := os.Getenv("GPUPOOL_CUDA_VERSION")
	if setting == "" {
		return math.MaxInt32, nil
	}
	before, after, _ := strings.Cut(setting, ".")
	major, majorErr := strconv.ParseUint(before, 10, 8)
	minor, minorErr := strconv.ParseUint(after, 10, 8)
	if majorErr != nil || minorErr != nil || minor > 99 {
		return 0, fmt.Errorf("GPUPOOL_CUDA_VERSION must be a version such as 12.2, not %q", setting)
	}
	return int32(1000*major + 10*minor), nil
}
