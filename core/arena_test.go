package core_test

import "github.com/gpupool/gpupool/core"

func (r *rig) inArena(a core.Arena, bytes int) core.Buffer {
	r.t.Helper()
	return must(a.Alloc(bytes, 1, core.AccessReadWrite))(r)
}
