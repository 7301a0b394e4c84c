// Pipeline uploads on one stream and computes on another, with nothing but guards between them.
// The upload is held up, so that a control without the guards computes from stale input.
//
// Usage: pipeline DEVICE PTX
package main

import (
	"fmt"
	"log"
	"os"
	"time"
	"unsafe"

	"github.com/gpupool/gpupool/core"
)

const (
	count     = 1 << 16
	blockSize = 256
	// maxStall turns a deadlock into a failed check.
	maxStall = 10 * time.Second
)

type pipeline struct {
	copy, compute core.Stream
	input, output core.Array[uint32]
	kernel        core.Kernel // none on the host driver
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: pipeline DEVICE PTX")
	}
	pool := must(core.Open(os.Args[1], core.PoolOptions{}))
	device := must(pool.Info())

	p := pipeline{copy: must(pool.NewStream()), compute: must(pool.NewStream())}
	p.input = must(core.Alloc[uint32](pool, count, p.copy))
	p.output = must(core.Alloc[uint32](pool, count, p.compute))
	if device.Driver == "cuda" {
		module := must(pool.LoadModule(must(os.ReadFile(os.Args[2]))))
		p.kernel = must(module.Kernel("transform"))
	}

	guarded, unguarded := p.run(p.withGuards), p.run(p.withoutGuards())
	check(pool.Close())
	fmt.Printf("Go      on %s: %d of %d values wrong with guards, %d without\n", device.Device, guarded, count, unguarded)
	if guarded != 0 || unguarded != count {
		log.Fatal("pipeline: expected none wrong with guards, and all without")
	}
}

// run queues an upload behind a stall, calls compute, ends the stall, and counts wrong results.
func (p pipeline) run(compute func()) (wrong int) {
	values := make([]uint32, count)
	check(p.input.Upload(values, p.copy))
	check(p.copy.Synchronize())
	for i := range values {
		values[i] = uint32(i + 1)
	}

	resume := make(chan struct{})
	check(p.copy.Enqueue(func() {
		select {
		case <-resume:
		case <-time.After(maxStall):
		}
	}))
	check(p.input.Upload(values, p.copy)) // staged in pinned memory, so this returns at once
	compute()
	close(resume)

	for i, got := range must(p.output.Download()) {
		if got != 3*values[i]+1 {
			wrong++
		}
	}
	return wrong
}

// withGuards says what the kernel reads and writes, and so the kernel follows the upload.
func (p pipeline) withGuards() {
	input, output := must(p.input.Read(p.compute)), must(p.output.Write(p.compute))
	p.launch(must(input.Ptr()), must(output.Ptr()))
	check(input.Release())
	check(output.Release())
}

// withoutGuards makes the classic mistake: it keeps addresses, and uses them with no order.
func (p pipeline) withoutGuards() func() {
	address := func(array core.Array[uint32]) core.Ptr {
		guard := must(array.WriteBlocking())
		defer func() { check(guard.Release()) }()
		return must(guard.Ptr())
	}
	input, output := address(p.input), address(p.output)
	return func() {
		p.launch(input, output)
		check(p.compute.Synchronize())
	}
}

// launch takes addresses so that the control can share it. Given core.Read(p.input) and
// core.Write(p.output) in their place, Launch would take and release the guards itself.
func (p pipeline) launch(input, output core.Ptr) {
	if p.kernel != 0 {
		check(p.kernel.Launch(p.compute, core.Dim{X: count / blockSize}, core.Dim{X: blockSize}, input, output, count))
		return
	}
	check(p.compute.Enqueue(func() {
		from, to := hostView(input), hostView(output)
		for i := range from {
			to[i] = 3*from[i] + 1
		}
	}))
}

// hostView works on the host driver, whose device memory is the process's own.
func hostView(ptr core.Ptr) *[count]uint32 {
	return (*[count]uint32)(unsafe.Add(nil, ptr))
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal("pipeline: ", err)
	}
}
