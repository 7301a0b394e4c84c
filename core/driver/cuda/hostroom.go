package cuda

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupool/gpupool/core/driver"
)

// hostReserve is left unpinned, for the process to go on with.
const hostReserve = 64 << 20

// checkHostRoom refuses to pin more than the system can give. Linux would not refuse: it would kill
// a process.
func checkHostRoom(bytes uint64) error {
	const pageTableShare = 256 // the kernel's and the driver's records of each small page
	if room := hostRoom(os.DirFS("/")); bytes > room || bytes/pageTableShare+hostReserve > room-bytes {
		return fmt.Errorf("cannot pin %d bytes, as the host has %d available: %w", bytes, room, driver.ErrOutOfMemory)
	}
	return nil
}

// A cgroupLayout names the memory controller's files in one version of cgroups.
type cgroupLayout struct{ controller, mount, limit, usage, statPrefix string }

var cgroupLayouts = []cgroupLayout{
	{"", "sys/fs/cgroup", "memory.max", "memory.current", ""},
	{"memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
}

// hostRoom is the least that the machine, and each cgroup above the process, can give without
// swapping. What cannot be read sets no bound.
func hostRoom(root fs.FS) uint64 {
	room := uint64(math.MaxInt64)
	if kibibytes, ok := readNumber(root, "proc/meminfo", "MemAvailable:"); ok {
		room = kibibytes << 10
	}
	groups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		for _, layout := range cgroupLayouts {
			if len(fields) < 3 || !slices.Contains(strings.Split(fields[1], ","), layout.controller) {
				continue
			}
			// A container may see its own group at the mount point, under whatever name.
			for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
				if room = layout.bound(root, path.Join(layout.mount, group), room); group == "/" {
					break
				}
			}
		}
	}
	return room
}

// bound lowers room to what one cgroup can give. Its cache of files counts as free.
func (c cgroupLayout) bound(root fs.FS, group string, room uint64) uint64 {
	limit, ok := readNumber(root, path.Join(group, c.limit), "")
	if !ok {
		return room
	}
	used, _ := readNumber(root, path.Join(group, c.usage), "")
	if limit-min(used, limit) >= room {
		return room
	}
	for _, list := range []string{"active_file ", "inactive_file "} {
		cached, _ := readNumber(root, path.Join(group, "memory.stat"), c.statPrefix+list)
		used -= min(cached, used)
	}
	return min(room, limit-min(used, limit))
}

// readNumber returns the number after key, on the first line that begins with that.
func readNumber(root fs.FS, file, key string) (uint64, bool) {
	text, _ := fs.ReadFile(root, file)
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, key); ok {
			digits, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.ParseUint(digits, 10, 64)
			return n, err == nil
		}
	}
	return 0, false
}
