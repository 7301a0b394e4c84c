package sim_test

import (
	"maps"
	"math/rand/v2"
	"testing"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// The model keeps every access, and for each stream the set of those that it follows. The checker
// forgets what it can, and must still find the first race at the same step.
func TestCheckerAgreesWithAPlainModel(t *testing.T) {
	type access struct {
		start, end uint64
		write      bool
	}
	races := 0
	const programs = 2000
	for seed := range uint64(programs) {
		r, random := newRig(t, sim.Config{Seed: seed}), rand.New(rand.NewPCG(seed, 1))
		streams := []driver.Stream{r.a, r.b, driver.Legacy}
		follows := []map[*access]bool{{}, {}, {}}
		var all []*access
		raced := false
		for step := 0; step < 8+int(seed%32) && !raced; step++ {
			i, j := random.IntN(3), random.IntN(3)
			switch choice := random.IntN(10); {
			case choice < 5:
				r.order(streams[j], streams[i])
				maps.Copy(follows[i], follows[j])
			case choice < 6:
				r.NoError(r.d.SynchronizeStream(streams[i]))
				for _, set := range follows {
					maps.Copy(set, follows[i])
				}
			default:
				start, bytes := random.Uint64N(32), 1+random.Uint64N(12)
				next := &access{start, start + bytes, choice < 8}
				for _, earlier := range all {
					overlap := earlier.start < next.end && next.start < earlier.end
					raced = raced || overlap && (earlier.write || next.write) && !follows[i][earlier]
				}
				all, follows[i][next] = append(all, next), true
				if addr := []uint64{r.addr, r.alias}[j%2] + start; next.write {
					r.write(streams[i], addr, bytes)
				} else {
					r.read(streams[i], addr, bytes)
				}
			}
			r.Equal(raced, r.m.Err() != nil, "seed %d, step %d", seed, step)
		}
		if raced {
			races++
		}
	}
	if races < programs/20 || races > programs-programs/20 {
		t.Errorf("%d of %d programs raced, which leaves one outcome untested", races, programs)
	}
}
