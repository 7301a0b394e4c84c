// These tests run on the device that GPUPOOL_TEST_DEVICE names: host (the default), cuda or sim.
// Those that need what the host driver lacks run on sim in its place.
//
// To hold on a GPU they run one at a time, with few streams, and stall one stream at once, as all
// host functions may share a thread. Under a stall they neither free pinned memory nor copy
// within it.
package core_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpupool/gpupool/core"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var testDriver, _, _ = strings.Cut(cmp.Or(os.Getenv("GPUPOOL_TEST_DEVICE"), "host"), ":")

func TestMain(m *testing.M) {
	if testDriver == "cuda" {
		if err := warmUpCUDA(); err != nil {
			fmt.Fprintln(os.Stderr, "cannot use the GPU:", err)
			os.Exit(1)
		}
	}
	m.Run()
}

// warmUpCUDA keeps the primary context for the whole run, and has the driver load the kernels
// behind fills and copies, which it might otherwise do behind a stall.
func warmUpCUDA() error {
	// Streams that share a hardware queue hold each other up.
	if err := os.Setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32"); err != nil {
		return err
	}
	pool, err := core.DefaultPool("cuda")
	if err != nil {
		return err
	}
	s, err := pool.NewStream()
	if err != nil {
		return err
	}
	errs := []error{}
	for _, count := range []int{2, kib, mib} {
		b, err := pool.Alloc(count, 4, s, core.BufferOptions{})
		errs = append(errs, err,
			b.Fill([]byte{1}, s), b.Fill([]byte{1, 2}, s), b.Fill([]byte{1, 2, 3, 4}, s),
			b.CopyRange(b, s, 0, count/2, count/2), b.Upload(make([]byte, 4*count), s, 0),
			b.Download(make([]byte, 4*count), 0), b.Close())
	}
	return errors.Join(append(errs, s.Close(), pool.Trim())...)
}
