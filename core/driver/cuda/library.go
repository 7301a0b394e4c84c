package cuda

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/ebitengine/purego"

	"github.com/gpupool/gpupool/core/driver"
)

const (
	libraryName = "libcuda.so.1"
	// oldestVersion is 12.2, that of driver 535.
	oldestVersion = 12020
)

// load opens and initializes the library. CUDA never recovers from a failure of that.
var load = sync.OnceValue(func() error {
	// The text of a loader's error belongs to the thread.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	library, err := purego.Dlopen(libraryName, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		if notInstalled(err.Error()) {
			return fmt.Errorf("%w: %s is not installed", driver.ErrNoDevice, libraryName)
		}
		return fmt.Errorf("cannot load the CUDA driver: %w", err)
	}
	// An old driver lacks newer symbols, but should be refused for its version.
	if err := bind(library, cuInit, cuDriverGetVersion, cuGetErrorName, cuGetErrorString); err != nil {
		return err
	}
	version, err := initialize()
	if err != nil {
		return err
	}
	return bind(library, slices.DeleteFunc(slices.Clone(procs), func(p *proc) bool { return p.version > version })...)
})

// notInstalled reads a loader's message, which may be translated. It begins with the bare name
// only if the search found no file that the process can use.
func notInstalled(message string) bool {
	return strings.HasPrefix(message, libraryName+": ") &&
		!strings.Contains(message, "ELF") && !strings.Contains(message, "Permission denied")
}

func bind(library uintptr, wanted ...*proc) error {
	for _, p := range wanted {
		addr, err := purego.Dlsym(library, p.symbol)
		if err != nil {
			return fmt.Errorf("the CUDA driver lacks %s: %w", p.symbol, err)
		}
		p.addr = addr
	}
	return nil
}

// initialize returns the version of CUDA to go by.
func initialize() (int32, error) {
	newest, err := driver.NewestCUDAVersion()
	if err != nil {
		return 0, err
	}
	if r := cuInit.call(0); r != success {
		return 0, newError(cuInit, r)
	}
	s := borrow()
	defer s.release()
	if r := cuDriverGetVersion.call(s.cells[0].addr()); r != success {
		return 0, newError(cuDriverGetVersion, r)
	}
	version := min(*s.cells[0].int32(), newest)
	if version < oldestVersion {
		return 0, fmt.Errorf("the NVIDIA driver supports CUDA %s, and gpupool needs %s or later",
			versionName(version), versionName(oldestVersion))
	}
	return version, nil
}

func versionName(version int32) string { return fmt.Sprintf("%d.%d", version/1000, version%1000/10) }
