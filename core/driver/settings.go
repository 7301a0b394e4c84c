package driver

import (
	"fmt"
	"os"
)

// ErrVirtualMemoryOff is the ErrUnsupported of a device that was opened under VirtualMemoryOff.
var ErrVirtualMemoryOff = fmt.Errorf("GPUPOOL_VIRTUAL_MEMORY=0 has switched off virtual memory management: %w", ErrUnsupported)

// VirtualMemoryOff says whether GPUPOOL_VIRTUAL_MEMORY=0 asks the drivers to open devices as if
// they had no virtual memory.
func VirtualMemoryOff() bool { return os.Getenv("GPUPOOL_VIRTUAL_MEMORY") == "0" }
