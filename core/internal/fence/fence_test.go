package fence_test

import (
	"flag"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
	"github.com/gpupool/gpupool/core/internal/fence"
)

func init() { _ = flag.Set("rapid.seed", "1") }

type rig struct {
	*require.Assertions
	*fence.Registry
	machine *sim.Machine
	device  *sim.Device
	streams map[*fence.Timeline]driver.Stream
}

type cleaner interface {
	require.TestingT
	Cleanup(func())
}

func newRig(t cleaner, config sim.Config) *rig {
	r := &rig{Assertions: require.New(t), machine: sim.New(config), streams: map[*fence.Timeline]driver.Stream{}}
	device, err := r.machine.Open(0)
	r.NoError(err)
	r.device, r.Registry = device, fence.NewRegistry(device)
	t.Cleanup(func() {
		r.Close()
		r.Zero(r.machine.Live().Events)
		r.NoError(r.machine.Err())
	})
	return r
}

func (r *rig) line(lasting bool) *fence.Timeline {
	stream, err := r.device.CreateStream()
	r.NoError(err)
	line := r.New(stream)
	if r.streams[line] = stream; lasting {
		line.SetLasting()
	}
	return line
}

func (r *rig) record(line *fence.Timeline) fence.Fence {
	f, err := line.Record()
	r.NoError(err)
	return f
}

// work queues a host function, and returns its place and whether it has run.
func (r *rig) work(line *fence.Timeline) (sim.Position, *bool) {
	ran := new(bool)
	r.NoError(r.device.Enqueue(r.streams[line], func() { *ran = true }))
	at, err := r.device.User().Position(r.streams[line])
	r.NoError(err)
	return at, ran
}

func TestFencesCoverTheWorkBeforeThem(t *testing.T) {
	type covered struct {
		fence.Fence
		work sim.Position
		ran  *bool
	}
	rapid.Check(t, func(t *rapid.T) {
		r := newRig(t, sim.Config{Seed: rapid.Uint64().Draw(t, "seed")})
		// There are more lines than one can remember its waits on.
		lines := make([]*fence.Timeline, 20)
		for i := range lines {
			lines[i] = r.line(i%2 == 0)
		}
		var made []covered
		anyLine := func(t *rapid.T) *fence.Timeline { return lines[rapid.IntRange(0, len(lines)-1).Draw(t, "line")] }
		anyFence := func(t *rapid.T) covered { return made[rapid.IntRange(0, len(made)-1).Draw(t, "fence")] }
		mark := func(t *rapid.T) {
			line := anyLine(t)
			at, ran := r.work(line)
			f := line.Next()
			if rapid.Bool().Draw(t, "recorded") {
				f = r.record(line)
			}
			made = append(made, covered{f, at, ran})
		}
		mark(t)
		t.Repeat(map[string]func(*rapid.T){
			"mark": mark,
			"await": func(t *rapid.T) {
				line, f := anyLine(t), anyFence(t)
				r.NoError(line.Await(f.Fence))
				follows, err := r.device.User().Follows(r.streams[line], f.work)
				r.NoError(err)
				r.True(follows)
			},
			"wait": func(t *rapid.T) {
				f := anyFence(t)
				r.NoError(f.Wait())
				r.True(f.Passed())
			},
			"look": func(t *rapid.T) { fence.NewRound().Passed(anyFence(t).Fence) },
			"": func(*rapid.T) {
				for _, f := range made {
					r.True(*f.ran || !f.Passed(), "a fence has passed ahead of its work")
				}
			},
		})
	})
}

func TestSetKeepsTheLatestFenceOfEachLine(t *testing.T) {
	r := newRig(t, sim.Config{})
	lines := []*fence.Timeline{r.line(true), r.line(true), r.line(true)}
	latest := func(fences ...fence.Fence) map[*fence.Timeline]uint64 {
		seqs := map[*fence.Timeline]uint64{}
		for _, f := range fences {
			if f.Seq > seqs[f.Line] {
				seqs[f.Line] = f.Seq
			}
		}
		return seqs
	}
	lists := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) fence.Fence {
		return fence.Fence{Line: lines[rapid.IntRange(0, 2).Draw(t, "line")], Seq: rapid.Uint64Range(0, 3).Draw(t, "seq")}
	}), 0, 4)
	rapid.Check(t, func(t *rapid.T) {
		old, gone, added := lists.Draw(t, "old"), lists.Draw(t, "gone"), lists.Draw(t, "added")
		covered := latest(gone...)
		want := latest(append(slices.DeleteFunc(slices.Clone(old), func(f fence.Fence) bool {
			return f.Seq <= covered[f.Line]
		}), added...)...)
		set := func(fences []fence.Fence) fence.Set { return fence.Set{}.Union(fences) }
		for _, got := range []fence.Set{set(old).Minus(set(gone)).Union(added), set(old).Replace(set(gone), set(added))} {
			require.Equal(t, want, latest(got...))
			require.Len(t, got, len(want))
		}
	})
}

func TestEventsAreRecordedOnDemandAndWaitsRemembered(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	line, waiter := r.line(true), r.line(true)
	f, err := line.Position()
	r.NoError(err)
	r.NoError(line.Await(f))
	r.Zero(r.machine.Calls("Record", "Wait"))
	for range 3 {
		r.NoError(waiter.Await(f))
	}
	r.Equal(2, r.machine.Calls("Record", "Wait"))
}

func TestEventsAreReused(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	line := r.line(true)
	for range 2000 {
		r.record(line)
		r.machine.Drain()
	}
	r.LessOrEqual(r.machine.Calls("CreateEvent"), 64)
	r.Less(r.machine.Calls("Passed"), 200)
}

func TestRetiredLinesKeepTheirFencesAndFewEvents(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	for range 500 {
		line := r.line(true)
		_, ran := r.work(line)
		f := line.Next()
		r.Retire(line)
		r.NoError(r.device.DestroyStream(r.streams[line]))
		r.NoError(f.Wait())
		r.True(*ran)
	}
	r.Less(r.machine.Live().Events, 10)
	r.Zero(r.machine.Calls("RecordContext"))
}

func TestFailedRecordSynchronizesOrStaysPending(t *testing.T) {
	r := newRig(t, sim.Config{Lazy: true})
	line := r.line(false)
	failing := func(methods ...string) {
		r.machine.Intercept(func(method string) error {
			if slices.Contains(methods, method) {
				return sim.ErrInjected
			}
			return nil
		})
	}
	_, ran := r.work(line)
	failing("Record")
	r.True(r.record(line).Passed() && *ran)

	_, ran = r.work(line)
	failing("Record", "SynchronizeStream")
	f, err := line.Record()
	r.ErrorIs(err, sim.ErrInjected)
	r.False(f.Passed())
	r.NoError(r.Pending().Wait())
	r.True(*ran)
}

func TestCapturedFencePassesOnlyWithItsGraph(t *testing.T) {
	r := newRig(t, sim.Config{})
	line, outsider := r.line(true), r.line(true)
	inside := r.NewCaptured(line, 1)
	f := inside.Next()
	r.NoError(line.Synchronize())
	r.True(f.Captured())
	r.False(fence.NewRound().Passed(f) || outsider.Sees(f))
	r.ErrorIs(f.Wait(), fence.ErrHeldByGraph)
	inside.End()
	r.True(f.Passed())
}
