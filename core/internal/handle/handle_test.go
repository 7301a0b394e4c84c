package handle

import (
	"flag"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func TestOnlyLiveHandlesAreFound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		table := &Table[uint64]{Kind: Kind(rapid.IntRange(1, 1<<kindBits-1).Draw(t, "kind"))}
		var issued, live []uint64
		check := func(t *rapid.T, h uint64) {
			require.Equal(t, slices.Contains(issued, h), table.Issued(h))
			require.Equal(t, slices.Contains(live, h), table.Get(h) != nil)
		}
		t.Repeat(map[string]func(*rapid.T){
			"open": func(t *rapid.T) {
				s := table.New(Shard(rapid.IntRange(0, Shards-1).Draw(t, "shard")))
				require.Nil(t, table.Get(s.Handle()), "the handle is live before it is published")
				s.Value = s.Publish()
				require.NotContains(t, issued, s.Value)
				require.Equal(t, table.Kind, KindOf(s.Value))
				issued, live = append(issued, s.Value), append(live, s.Value)
			},
			"close": func(t *rapid.T) {
				if len(live) == 0 {
					t.Skip()
				}
				h := rapid.SampledFrom(live).Draw(t, "handle")
				s := table.Get(h)
				require.Equal(t, h, s.Value)
				require.True(t, s.End(h))
				table.Recycle(s)
				live = slices.DeleteFunc(live, func(other uint64) bool { return other == h })
			},
			"damage": func(t *rapid.T) {
				check(t, rapid.SampledFrom(append([]uint64{0}, issued...)).Draw(t, "handle")^1<<rapid.IntRange(0, 63).Draw(t, "bit"))
			},
			"": func(t *rapid.T) {
				for _, h := range append([]uint64{0}, issued...) {
					check(t, h)
				}
				require.ElementsMatch(t, live, slices.Collect(table.Live()))
			},
		})
	})
}

func TestSlotIsRetiredAfterItsLastGeneration(t *testing.T) {
	table := &Table[int]{Kind: 1}
	s := table.New(0)
	s.issued.Add((1<<generationBits - 3) << indexBits)
	table.Recycle(s)
	require.Same(t, s, table.New(0))
	require.Equal(t, table.Kind, KindOf(s.Handle()))
	table.Recycle(s)
	require.NotSame(t, s, table.New(0))
}

func TestSlotsThatOneShardFreesServeTheOthers(t *testing.T) {
	const live = 1000
	table := &Table[int]{Kind: 1}
	for shard := range Shard(Shards) {
		var slots []*Slot[int]
		for range live {
			slots = append(slots, table.New(shard))
		}
		for _, s := range slots {
			table.Recycle(s)
		}
	}
	require.Less(t, table.slots, uint64(live+2*batchSlots*Shards))
}

func TestOneThreadEndsEachHandleWhileTheTableGrows(t *testing.T) {
	const threads, each = 4, 3 * chunkSlots
	var (
		table = &Table[int]{Kind: 1}
		ends  atomic.Int64
		group sync.WaitGroup
	)
	for thread := range threads {
		group.Go(func() {
			for range each {
				table.New(Shard(thread % 2)).Publish()
			}
			for h := range table.Live() {
				if s := table.Get(h); s != nil && s.End(h) {
					ends.Add(1)
				}
			}
		})
	}
	group.Wait()
	require.EqualValues(t, threads*each, ends.Load())
}
