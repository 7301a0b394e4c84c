package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const header = "../../include/gpupool.h"

func TestEditsOfTheHeader(t *testing.T) {
	const trim = "gpupool_status gpupool_pool_trim(gpupool_pool pool);"
	edits := map[string]struct{ from, to, broken string }{
		"a new call":          {trim, trim + "\nvoid gpupool_new(void);", ""},
		"a renamed parameter": {trim, "gpupool_status gpupool_pool_trim(gpupool_pool p);", ""},
		"a new constant":      {"GPUPOOL_OK = 0,", "GPUPOOL_OK = 0, GPUPOOL_NEW = 99,", ""},
		"a new struct":        {trim, trim + "\ntypedef struct { int n; } gpupool_new;", ""},
		"a new last option":   {"} gpupool_stage_options;", "int64_t more; } gpupool_stage_options;", ""},

		"a removed call":       {trim, "", "call gpupool_pool_trim is gone"},
		"a new parameter":      {trim, "gpupool_status gpupool_pool_trim(gpupool_pool pool, int n);", "call gpupool_pool_trim was"},
		"a renumbered enum":    {"GPUPOOL_MEMORY_PINNED = 1", "GPUPOOL_MEMORY_PINNED = 2", "GPUPOOL_MEMORY_PINNED was 1, and is 2"},
		"a narrower type":      {"uint64_t gpupool_ptr;", "uint32_t gpupool_ptr;", "type gpupool_ptr was uint64_t"},
		"a changed callback":   {"(*gpupool_host_func)(void *user_data)", "(*gpupool_host_func)(void)", "type gpupool_host_func was"},
		"a moved field":        {"int64_t live_bytes;", "int64_t first; int64_t live_bytes;", "field gpupool_stats.live_bytes was 8"},
		"a grown plain struct": {"} gpupool_range;", "int64_t step; } gpupool_range;", "size gpupool_range was 16, and is 24"},
		"an option in padding": {"} gpupool_stage_options;", "bool more; } gpupool_stage_options;", "padding"},
	}
	text, err := os.ReadFile(header)
	require.NoError(t, err)
	described, err := describe(header)
	require.NoError(t, err)
	before := parseFacts(described.String())

	for name, edit := range edits {
		t.Run(name, func(t *testing.T) {
			require.Contains(t, string(text), edit.from)
			edited := filepath.Join(t.TempDir(), "gpupool.h")
			require.NoError(t, os.WriteFile(edited, []byte(strings.Replace(string(text), edit.from, edit.to, 1)), 0o644))
			now, err := describe(edited)
			require.NoError(t, err)
			if broken := breaks(before, now); edit.broken == "" {
				require.Empty(t, broken)
			} else {
				require.Contains(t, strings.Join(broken, "\n"), edit.broken)
			}
		})
	}
}
