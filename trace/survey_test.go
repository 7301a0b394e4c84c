package trace_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/trace"
)

func TestSurveyAgreesWithARealPool(t *testing.T) {
	traces, err := trace.ReadFile(filepath.Join(recorded, "gnn_sampled.csv.gz"))
	require.NoError(t, err)
	history := traces[0]
	layout, err := trace.Survey(history, nil)
	require.NoError(t, err)
	assert.Equal(t, layout.PeakReservedBytes, layout.Reserved.Peak())

	pool, err := core.Open("host", core.PoolOptions{})
	require.NoError(t, err)
	defer pool.Close()
	if info, err := pool.Info(); err == nil && info.FreeBytes < 2*layout.PeakReservedBytes {
		t.Skip("the host device is too small for the trace")
	}
	result, err := trace.Replay(pool, history, trace.Options{})
	require.NoError(t, err)
	assert.InEpsilon(t, result.PeakReservedBytes, layout.PeakReservedBytes, 0.01)
}

func TestSurveyedBlocksLieOnMappedPages(t *testing.T) {
	traces, err := trace.ReadFile(filepath.Join(recorded, "serve_four_streams.csv.gz"))
	require.NoError(t, err)
	layout, err := trace.Survey(traces[0], nil)
	require.NoError(t, err)
	require.Positive(t, layout.PageMoves)

	pageBytes, pending := uint64(layout.PageBytes), layout.Mappings
	mappedUntil := map[uint64]int{}
	for i, event := range traces[0].Events {
		for ; len(pending) > 0 && pending[0].From <= i; pending = pending[1:] {
			for at := uint64(0); at < pending[0].Bytes; at += pageBytes {
				mappedUntil[pending[0].Address+at] = pending[0].To
			}
		}
		start := layout.Addresses[event.Block]
		end := start + uint64(traces[0].Blocks[event.Block].Bytes)
		for page := start - start%pageBytes; page < end; page += pageBytes {
			if mappedUntil[page] < i || (mappedUntil[page] == i && event.Op == trace.Alloc) {
				t.Fatalf("event %d: page %#x is not mapped", i, page)
			}
		}
	}
}
