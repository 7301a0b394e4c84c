package core_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
)

func TestSizesAreReadAsPeopleWriteThem(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "4096": 4096, "1.5 GB": 1_500_000_000, "8GiB": 8 << 30, " 8gib\n": 8 << 30, "0.5MiB": 512 * kib, "64TiB": 1 << 46,
	} {
		got, err := core.ParseSize(text)
		require.NoError(t, err)
		require.Equal(t, want, got, text)
	}
}

func TestBadSizesAreRefusedByName(t *testing.T) {
	for _, text := range []string{"", "GiB", "-1", "1,5GB", "8 gigs", "1.2.3", "50%", "0.9", "65TiB", "18446744073709551616", "NaN"} {
		_, err := core.ParseSize(text)
		require.ErrorIs(t, err, core.ErrInvalidArgument, text)
		require.ErrorContains(t, err, strconv.Quote(text))
	}
}

func TestEnvironmentLimitsOnlyTheDefaultPool(t *testing.T) {
	if !inChild() { // a default pool lasts as long as the process
		require.Contains(t, runChild(t), "PASS")
		return
	}
	r := &rig{Assertions: require.New(t), t: t}
	t.Setenv("GPUPOOL_LIMIT", "plenty")
	r.refused(errOf(core.DefaultPool("host")), core.ErrInvalidArgument, "GPUPOOL_LIMIT", `"plenty"`)
	t.Setenv("GPUPOOL_LIMIT", "8")
	r.refused(errOf(core.DefaultPool("host")), core.ErrInvalidArgument, "GPUPOOL_LIMIT", "at least")

	t.Setenv("GPUPOOL_LIMIT", "32MiB")
	r.pool = must(core.DefaultPool("host"))(r)
	r.raw(32*mib, 0)
	r.refused(errOf(r.pool.AllocRaw(1, 0)), core.ErrOutOfMemory, "limit 32 MiB")
	private := must(core.Open("host", core.PoolOptions{}))(r)
	r.Zero(must(private.Info())(r).Limit)
	r.NoError(private.Close())
}
