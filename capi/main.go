// Command capi is libgpupool.so, the C ABI that include/gpupool.h describes.
//
// A call passes through a generated entry point in C (entries.gen.c), which keeps forked children and
// host functions out of Go, and then a generated export (exports.gen.go), which checks the pointers
// and calls package core. The other files are what those two share.
package main

// #cgo CFLAGS: -Wall -Werror
// #cgo LDFLAGS: -Wl,--wrap=sigaction -Wl,--wrap=x_cgo_bindm -Wl,--wrap=pthread_create
// #include "process.h"
// void gp_use_watches(uintptr_t table);
import "C"

import (
	"sync"
	"unsafe"
)

var openedDevices sync.Map

// quiesceAtExit is called when a pool has opened. Exit handlers run last first, so one registered
// now runs before those of the pool's driver. A new device name may have started a new driver.
func quiesceAtExit(device string) {
	if _, seen := openedDevices.LoadOrStore(device, true); !seen {
		C.gp_quiesce_at_exit()
	}
}

func useWatches(table unsafe.Pointer) { C.gp_use_watches(C.uintptr_t(uintptr(table))) }

func main() {}
