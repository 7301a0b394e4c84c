package cuda

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

func TestHostRoom(t *testing.T) {
	const meminfo = "MemTotal:  9000 kB\nMemAvailable:   8000 kB\n"
	for name, c := range map[string]struct {
		want  uint64
		files map[string]string
	}{
		"nothing to read": {math.MaxInt64, nil},
		"no limit": {8000 << 10, map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job\n",
			"sys/fs/cgroup/job/memory.max": "max\n", "sys/fs/cgroup/job/memory.current": "5\n",
		}},
		"a parent's limit, less what is not cache": {1000 - 900 + 30 + 400, map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max": "2000\n", "sys/fs/cgroup/job/step/memory.current": "100\n",
			"sys/fs/cgroup/job/memory.max": "1000\n", "sys/fs/cgroup/job/memory.current": "900\n",
			"sys/fs/cgroup/job/memory.stat": "file 800\nshmem 370\ninactive_file 400\nactive_file 30\n",
		}},
		"version 1 in a container": {1000 - 900 + 50, map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n", "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
			"sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
		}},
		"over the limit": {0, map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "1000\n", "sys/fs/cgroup/memory.current": "1001\n",
		}},
	} {
		root := fstest.MapFS{}
		for file, text := range c.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		require.Equal(t, c.want, hostRoom(root), name)
	}
}

func TestAllOfTheMachineCannotBePinned(t *testing.T) {
	total, ok := readNumber(os.DirFS("/"), "proc/meminfo", "MemTotal:")
	require.True(t, ok)
	require.NoError(t, checkHostRoom(1))
	for _, bytes := range []uint64{total << 10, math.MaxUint64} {
		require.ErrorIs(t, checkHostRoom(bytes), driver.ErrOutOfMemory)
	}
}

// mappingAt returns the entry of /proc/self/smaps that begins at addr, and all that follows it.
func mappingAt(t *testing.T, addr uint64) string {
	maps, err := os.ReadFile("/proc/self/smaps")
	require.NoError(t, err)
	_, entry, _ := strings.Cut(string(maps), fmt.Sprintf("\n%x-", addr))
	return entry
}

func TestSharedMemoryIsPresentAndHuge(t *testing.T) {
	const hugePages = 9
	memory, err := mapShared(hugePages*hugePageBytes + 1)
	require.NoError(t, err)
	defer func() { require.NoError(t, unmap(memory)) }()
	addr := uint64(addressOf(&memory[0]))
	require.Zero(t, addr%hugePageBytes)
	entry := fstest.MapFS{"entry": {Data: []byte(mappingAt(t, addr))}}
	present, _ := readNumber(entry, "entry", "Rss:")
	require.EqualValues(t, hugePages*hugePageBytes+os.Getpagesize(), present<<10)

	if huge, _ := readNumber(entry, "entry", "ShmemPmdMapped:"); huge == 0 {
		require.Error(t, unix.Madvise(memory, unix.MADV_COLLAPSE), "the system has huge pages, and none was taken")
		t.Skip("the system gives shared memory no huge pages")
	}
}

func BenchmarkGPUPinning(b *testing.B) {
	opened, err := Open(0)
	if errors.Is(err, driver.ErrNoDevice) {
		b.Skipf("this benchmark needs a GPU: %v", err)
	}
	require.NoError(b, err)
	d := opened.(*device)
	defer d.Close()
	for _, bytes := range []uint64{4 << 20, 64 << 20, 4 << 30} {
		for _, register := range []bool{false, true} {
			b.Run(fmt.Sprintf("%dMiB/register=%t", bytes>>20, register), func(b *testing.B) {
				d.canRegister = register
				for b.Loop() {
					addr, err := d.AllocPinned(bytes)
					b.StopTimer()
					require.NoError(b, err)
					require.NoError(b, d.FreePinned(addr))
					b.StartTimer()
				}
			})
		}
	}
}
