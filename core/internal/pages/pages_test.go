package pages_test

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver/sim"
	"github.com/gpupool/gpupool/core/internal/pages"
)

const granule, granules = 64 << 10, 64

// A model is the size of the page at each address that starts one.
type model map[uint64]uint64

func (m model) at(addr uint64) (start uint64, mapped bool) {
	for start, bytes := range m {
		if addr-start < bytes {
			return start, true
		}
	}
	return 0, false
}

func (m model) hasRoom(addr, bytes, end uint64) bool {
	for at := addr; at < addr+bytes; at += granule {
		if _, mapped := m.at(at); mapped || at >= end {
			return false
		}
	}
	return true
}

func TestTableAgreesWithAPlainModelWhateverFails(t *testing.T) {
	for seed := range uint64(20) {
		machine, random := sim.New(sim.Config{Granularity: granule}), rand.New(rand.NewPCG(seed, 0))
		device, err := machine.Open(0)
		require.NoError(t, err)
		var total pages.Total
		table, mapped := pages.New(device, granule, &total), model{}
		var bases [3]uint64
		for i := range bases {
			bases[i], err = table.Reserve(granules * granule)
			require.NoError(t, err)
		}
		machine.Intercept(func(string) error {
			if random.IntN(8) == 0 {
				return sim.ErrInjected
			}
			return nil
		})
		for range 300 {
			base := bases[random.IntN(len(bases))]
			addr, end := base+random.Uint64N(granules)*granule, base+granules*granule
			change(table, mapped, random, addr, end)
			require.Equal(t, base, table.SegmentAt(addr))
			require.Equal(t, machine.Live().PageBytes, total.Bytes)
			require.LessOrEqual(t, table.Bytes(), total.Bytes)
			agrees(t, table, mapped, base, end)
		}
		machine.Intercept(nil)
		require.NoError(t, table.Close(nil))
		require.Zero(t, total.Bytes)
		require.Equal(t, sim.Resources{Devices: 1}, machine.Live())
		require.NoError(t, machine.Err())
	}
}

// change unmaps the page at an address, or puts a new or a moved one there.
func change(table *pages.Table, mapped model, random *rand.Rand, addr, end uint64) {
	if start, ok := mapped.at(addr); ok {
		if table.Unmap(table.At(addr)) == nil {
			delete(mapped, start)
		}
		return
	}
	bytes, add := (1+random.Uint64N(5))*granule, table.Create
	if starts := slices.Sorted(maps.Keys(mapped)); len(starts) > 0 && random.IntN(2) == 0 {
		from := table.At(starts[random.IntN(len(starts))])
		bytes, add = from.Bytes, func(addr, _ uint64) error { return table.Alias(addr, from) }
	}
	if mapped.hasRoom(addr, bytes, end) && add(addr, bytes) == nil {
		mapped[addr] = bytes
	}
}

func agrees(t *testing.T, table *pages.Table, mapped model, base, end uint64) {
	t.Helper()
	for addr := base + 1; addr < end; addr += granule {
		start, ok := mapped.at(addr)
		if p := table.At(addr); ok != (p != nil) || ok && (p.Addr != start || p.Bytes != mapped[start]) {
			t.Fatalf("the page at %#x is %+v, and should begin at %#x", addr, p, start)
		}
	}
}

func TestWalksYieldOnlyWholePages(t *testing.T) {
	device, err := sim.New(sim.Config{Granularity: granule}).Open(0)
	require.NoError(t, err)
	table := pages.New(device, granule, new(pages.Total))
	base, err := table.Reserve(granules * granule)
	require.NoError(t, err)
	for _, page := range [][2]uint64{{0, 2}, {2, 1}, {3, 4}, {7, 2}} {
		require.NoError(t, table.Create(base+page[0]*granule, page[1]*granule))
	}
	inner := []*pages.Page{table.At(base + 2*granule), table.At(base + 3*granule)}
	require.Equal(t, inner, slices.Collect(table.Within(base+1, base+9*granule-1)))
	slices.Reverse(inner)
	require.Equal(t, inner, slices.Collect(table.Backward(base+1, base+9*granule-1)))
	require.Len(t, slices.Collect(table.Within(base, base+granules*granule)), 4)
}
