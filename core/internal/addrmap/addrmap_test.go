package addrmap_test

import (
	"flag"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpupool/gpupool/core/internal/addrmap"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func values(m *addrmap.Map[int]) (all []int) {
	m.Each(func(v int) { all = append(all, v) })
	return all
}

func TestAgreesWithGosMap(t *testing.T) {
	// Addresses within 256 bytes hash alike, so these collide often.
	addrs := rapid.Map(rapid.Uint64Range(1, 40), func(n uint64) uint64 { return n * 64 })
	rapid.Check(t, func(t *rapid.T) {
		m, model := new(addrmap.Map[int]), map[uint64]int{}
		for i, addr := range rapid.SliceOfN(addrs, 100, 300).Draw(t, "addresses") {
			want, there := model[addr]
			require.Equal(t, there, m.Update(addr, func(v *int) { *v++ }))
			got, ok := m.Take(uint64(i%3), addr)
			require.Equal(t, there, ok)
			if there {
				require.Equal(t, want+1, got)
				delete(model, addr)
			} else {
				m.Put(uint64(i%70), addr, i)
				model[addr] = i
			}
		}
		require.ElementsMatch(t, slices.Collect(maps.Values(model)), values(m))
		_, ok := m.Take(0, 0)
		require.False(t, ok)
	})
}

func TestGrowsAndShrinksUnderManyThreads(t *testing.T) {
	const threads, each = 4, 5000
	var (
		m     addrmap.Map[int]
		group sync.WaitGroup
	)
	for thread := range threads {
		addr := func(i int) uint64 { return uint64(1+i*threads+thread) * 256 }
		group.Go(func() {
			for i := range each {
				m.Put(uint64(thread), addr(i), i)
			}
			for i := range each - 1 {
				got, ok := m.Take(uint64(i%threads), addr(i))
				assert.True(t, ok && got == i, "value %d came back as %d", i, got)
			}
		})
	}
	group.Wait()
	require.Equal(t, slices.Repeat([]int{each - 1}, threads), values(&m))
}

func TestChurnAllocatesNothing(t *testing.T) {
	const live = 100
	var m addrmap.Map[int]
	next := uint64(1)
	require.Zero(t, testing.AllocsPerRun(1, func() {
		for range 4000 {
			m.Put(0, next*256, 0)
			m.Take(0, (next-live)*256)
			next++
		}
	}))
}
