package sim_test

import (
	"testing"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// mistakes holds, for each rule, programs that break it and no other.
var mistakes = map[sim.Rule]map[string]func(*rig){
	sim.Race: {
		"write after write": func(r *rig) { r.write(r.a, r.addr, 8); r.write(r.b, r.addr+7, 8) },
		"read after write":  func(r *rig) { r.write(r.a, r.addr, 8); r.read(r.b, r.addr, 8) },
		"through an alias":  func(r *rig) { r.write(r.a, r.addr, 8); r.write(r.b, r.alias, 8) },
		"write after the first of two reads": func(r *rig) {
			r.read(r.a, r.addr, 8)
			r.read(r.b, r.addr, 8)
			r.write(r.b, r.addr, 8)
		},
		"beside a later write": func(r *rig) {
			r.write(r.a, r.addr, 16)
			e := r.mark(r.a)
			r.write(r.a, r.addr+4, 4)
			r.NoError(r.d.Wait(r.b, e))
			r.read(r.b, r.addr, 16)
		},
		"finished, but the host cannot know": func(r *rig) {
			r.write(r.a, r.addr, 8)
			r.m.Drain()
			r.write(r.b, r.addr, 8)
		},
		"on a reused handle": func(r *rig) {
			r.write(r.a, r.addr, 8)
			r.NoError(r.d.DestroyStream(r.a))
			r.Equal(r.a, must(r.d.CreateStream()))
			r.write(r.a, r.addr, 8)
		},
		"on handle 2 of two threads": func(r *rig) {
			r.write(driver.PerThread, r.addr, 8)
			r.user.SwitchThread(1)
			r.write(driver.PerThread, r.addr, 8)
		},
		"by the host": func(r *rig) { r.read(r.a, r.addr, 8); r.NoError(r.user.WriteNow(r.addr, []byte{1})) },
		"with a replay": func(r *rig) {
			s := r.capturing()
			r.write(s, r.addr, 8)
			r.write(r.a, r.addr, 8)
			r.NoError(must(r.user.EndCapture(s)).Launch(s))
		},
		"between branches of a graph": func(r *rig) {
			s := r.capturing()
			r.order(s, r.a)
			r.write(s, r.addr, 8)
			r.write(r.a, r.addr, 8)
			r.order(r.a, s)
			r.NoError(must(r.user.EndCapture(s)).Launch(s))
		},
	},
	sim.InUse: {
		"unmap":   func(r *rig) { r.read(r.a, r.addr, 8); r.NoError(r.d.Unmap(r.addr, granule)) },
		"release": func(r *rig) { r.read(r.a, r.addr, 8); r.NoError(r.d.ReleasePage(r.page)) },
		"free pinned": func(r *rig) {
			host := must(r.d.AllocPinned(8))
			r.write(r.a, host, 8)
			r.NoError(r.d.FreePinned(host))
			r.m.Drain()
		},
	},
	sim.Unmapped: {
		"past a page":        func(r *rig) { r.Error(r.d.Fill(r.addr+1, 0, 1, granule, r.a)) },
		"past pinned memory": func(r *rig) { r.Error(r.d.Copy(r.addr, must(r.d.AllocPinned(8)), 9, r.a)) },
		"by a replay": func(r *rig) {
			s := r.capturing()
			r.write(s, r.addr, 8)
			g := must(r.user.EndCapture(s))
			r.NoError(r.d.Unmap(r.addr, granule))
			r.Error(g.Launch(s))
		},
	},
	sim.Overlap: {
		"plainly":          func(r *rig) { r.Error(r.d.Copy(r.addr, r.addr+7, 8, r.a)) },
		"through an alias": func(r *rig) { r.Error(r.d.Copy(r.addr, r.alias, 8, r.a)) },
	},
	sim.BadHandle: {
		"stream": func(r *rig) { r.NoError(r.d.DestroyStream(r.a)); r.Error(second(r.d.Capture(r.a))) },
		"event": func(r *rig) {
			e := r.mark(r.a)
			r.NoError(r.d.DestroyEvent(e))
			r.Error(r.d.Wait(r.b, e))
		},
		"page":                func(r *rig) { r.NoError(r.d.ReleasePage(r.page)); r.Error(r.d.ReleasePage(r.page)) },
		"device":              func(r *rig) { r.NoError(r.d.Close()); r.Error(second(r.d.CreateEvent())) },
		"destroying a user's": func(r *rig) { r.Error(r.d.DestroyStream(must(r.user.CreateStream()))) },
	},
	sim.BadArgument: {
		"mapping twice":       func(r *rig) { r.Error(r.d.Map(r.addr, granule, r.page)) },
		"mapping unreserved":  func(r *rig) { r.Error(r.d.Map(r.addr+4*granule, granule, r.page)) },
		"unmapping too much":  func(r *rig) { r.Error(r.d.Unmap(r.addr, 2*granule)) },
		"unreserving mapped":  func(r *rig) { r.Error(r.d.Unreserve(r.addr, 4*granule)) },
		"a page of odd size":  func(r *rig) { r.Error(second(r.d.CreatePage(granule + 1))) },
		"a misaligned fill":   func(r *rig) { r.Error(r.d.Fill(r.addr+2, 0, 4, 1, r.a)) },
		"freeing a page":      func(r *rig) { r.Error(r.d.FreePinned(r.addr)) },
		"capturing on legacy": func(r *rig) { r.Error(r.user.BeginCapture(driver.Legacy)) },
	},
	sim.WrongContext: {
		"event":  func(r *rig) { r.Error(r.d.Record(must(must(r.m.OpenInNewContext(0)).CreateEvent()), r.a)) },
		"stream": func(r *rig) { r.Error(must(r.m.Open(1)).Fill(r.addr, 0, 1, 1, r.a)) },
	},
	sim.BrokenCapture: {
		"asking for the id": breaks(func(r *rig, s driver.Stream) error { return second(r.d.StreamID(s)) }),
		"synchronizing":     breaks(func(r *rig, s driver.Stream) error { return r.d.SynchronizeStream(s) }),
		"a host function":   breaks(func(r *rig, s driver.Stream) error { return r.d.Enqueue(s, func() {}) }),
		"an outside event":  breaks(func(r *rig, s driver.Stream) error { return r.d.Wait(s, r.mark(r.a)) }),
		"a query":           breaks(func(r *rig, s driver.Stream) error { return second(r.d.Passed(r.mark(s))) }),
		"a context event":   breaks(func(r *rig, _ driver.Stream) error { return r.d.RecordContext(r.mark(r.a)) }),
		"the legacy stream": func(r *rig) {
			r.NoError(r.user.BeginCapture(must(r.user.CreateBlockingStream())))
			r.Error(r.d.Fill(r.addr, 0, 1, 1, driver.Legacy))
		},
		"an unjoined branch": func(r *rig) {
			s := r.capturing()
			r.order(s, r.a)
			r.write(r.a, r.addr, 8)
			r.Error(second(r.user.EndCapture(s)))
		},
		"an event of an ended capture": func(r *rig) {
			s := r.capturing()
			e := r.mark(s)
			must(r.user.EndCapture(s))
			r.Error(r.d.Wait(r.a, e))
		},
	},
	sim.CallFromHostFunction: {
		"any call": func(r *rig) {
			r.NoError(r.d.Enqueue(r.a, func() { r.Error(second(r.d.CreateEvent())) }))
			r.m.Drain()
		},
	},
}

func breaks(call func(*rig, driver.Stream) error) func(*rig) {
	return func(r *rig) {
		s := r.capturing()
		r.Error(call(r, s))
		r.ErrorIs(second(r.d.Capture(s)), driver.ErrCapturing)
		r.Error(second(r.user.EndCapture(s)))
	}
}

func TestEveryRuleFires(t *testing.T) {
	for rule, programs := range mistakes {
		for name, program := range programs {
			t.Run(string(rule)+"/"+name, func(t *testing.T) {
				for seed := range uint64(8) {
					r := newRig(t, sim.Config{Seed: seed})
					program(r)
					r.Error(r.m.Err())
					for _, v := range r.m.Violations() {
						r.Equal(rule, v.Rule, v)
					}
				}
			})
		}
	}
}

func TestEveryKindOfOrderCounts(t *testing.T) {
	for name, order := range map[string]func(r *rig){
		"a wait":               func(r *rig) { r.order(r.a, r.b) },
		"a chain of waits":     func(r *rig) { r.order(r.a, driver.Legacy); r.order(driver.Legacy, r.b) },
		"a synchronized event": func(r *rig) { r.NoError(r.d.SynchronizeEvent(r.mark(r.a))) },
		"a synchronized waiter": func(r *rig) {
			r.order(r.a, driver.Legacy)
			r.NoError(r.d.SynchronizeStream(driver.Legacy))
		},
		"polling": func(r *rig) {
			for e, passed := r.mark(r.a), false; !passed; {
				passed = must(r.d.Passed(e))
			}
		},
		"a host function": func(r *rig) { r.NoError(r.d.Enqueue(r.a, func() {})); r.m.Drain() },
		"a context event": func(r *rig) {
			e := must(r.d.CreateEvent())
			r.NoError(r.d.DestroyStream(r.a))
			r.NoError(r.d.RecordContext(e))
			r.NoError(r.d.Wait(r.b, e))
		},
		"the legacy stream's barrier": func(r *rig) {
			r.order(r.a, must(r.user.CreateBlockingStream()))
			r.order(driver.Legacy, r.b)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, sim.Config{Lazy: true})
			r.write(r.a, r.addr, 8)
			order(r)
			r.write(r.b, r.alias, 8)
			r.NoError(r.m.Err())
		})
	}
}

func TestReadersAndNeighboursNeedNoOrder(t *testing.T) {
	r := newRig(t, sim.Config{})
	r.read(r.a, r.addr, 8)
	r.read(r.b, r.addr, 8)
	r.write(r.a, r.addr+8, 8)
	r.write(r.b, r.addr+16, 8)
	r.NoError(r.d.Unmap(r.alias, granule))
	r.NoError(r.m.Err())
}
