package proof

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

// A simulation is the simulated machine under a workload.
type simulation struct {
	*sim.Machine
	// ownCall spares the test's own driver calls from injected failures.
	ownCall atomic.Bool
	// unloadedEarly says that a module was unloaded under its launches.
	unloadedEarly atomic.Bool
	// excusedWaits are those of the checks, and not of the step that they check.
	excusedWaits int
	// waitsWhenShort says that memory is short, and that only a wait for the whole context may make room.
	waitsWhenShort bool
	// graphEnding says that a graph was destroyed, of which a pool may not have been told yet.
	graphEnding bool
}

// A setup is what a simulated workload runs on.
type setup struct {
	sim.Config
	core.PoolOptions
}

// randomSetup is roomy, under a limit, or on a small device; and each way, eager or slow.
func randomSetup(seed uint64) setup {
	dice := rand.New(rand.NewPCG(seed, 0))
	s := setup{Config: sim.Config{Seed: seed, Devices: 1 + dice.IntN(2), Lazy: dice.IntN(3) > 0}}
	s.IdlePolls = []int{0, 3, 30}[dice.IntN(3)]
	switch tight := (12 + dice.IntN(40)) << 20; dice.IntN(4) {
	case 0:
		s.CapacityBytes = uint64(tight)
	case 1, 2:
		s.Limit = tight
	}
	s.StagingLimit = []int{0, 64 << 10, 512 << 10}[dice.IntN(3)]
	s.NoContextEvents = dice.IntN(3) == 0
	s.NoVirtualMemory = dice.IntN(5) == 0
	// The larger granules bring every class of block within reach, and short reservations make many segments.
	s.Granularity = []uint64{64 << 10, 256 << 10, 512 << 10}[dice.IntN(3)]
	s.ReservationBytes = []uint64{0, 32 << 20}[dice.IntN(2)]
	s.UnreportedBytes = []uint64{0, 0, 1 << 30}[dice.IntN(3)]
	return s
}

// simulate starts a workload on a new machine.
func simulate(fatal func(failure), s setup) *workload {
	m := &simulation{Machine: sim.New(s.Config)}
	m.waitsWhenShort = (s.Limit != 0 || s.CapacityBytes != 0) && (s.NoContextEvents || s.NoVirtualMemory) ||
		s.StagingLimit != 0
	w := newWorkload(fatal, s.Seed)
	w.sim, w.windowWords = m, 1024
	w.logf("%+v", s)
	for ordinal := range s.Devices {
		d, pools, err := simulatedDevice(m.Machine, ordinal)
		w.must(err)
		d.tight = s.Limit != 0 || s.CapacityBytes != 0
		w.addDevice(d, &moduleWatch{emulator: pools, user: *d.sim, early: &m.unloadedEarly}, s.PoolOptions)
	}
	w.awaitBackground()
	return w
}

// inject fails the pool's driver calls for which decide returns an error. With nil it stops, and
// no further failure is forgiven.
func (w *workload) inject(decide func(method string) error) {
	w.injecting, w.injected = decide != nil, w.injected || decide != nil
	w.sim.Intercept(func(method string) error {
		if decide == nil || w.sim.ownCall.Load() {
			return nil
		}
		return decide(method)
	})
}

// injectAtRandom fails one call in so many. It spares those that destroy something, for which
// the pool has only two tries.
func (w *workload) injectAtRandom(calls int) {
	dice := rand.New(rand.NewPCG(w.seed, 1))
	w.inject(func(method string) error {
		if strings.HasPrefix(method, "Destroy") || dice.IntN(calls) > 0 {
			return nil
		}
		return sim.ErrInjected
	})
}

// simulatedDevice has all but its pool, for which it returns the driver.
func simulatedDevice(m *sim.Machine, ordinal int) (*device, *emulator, error) {
	own, ownErr := m.Open(ordinal)
	pools, err := m.Open(ordinal)
	if err = errors.Join(ownErr, err); err != nil {
		return nil, nil, err
	}
	user := own.User()
	d := &device{user: user, sim: &user}
	d.own = &emulator{Device: own, queue: d.queueSimulated, wrong: &d.wrong}
	_, err = d.loadKernels()
	return d, &emulator{Device: pools, queue: d.queueSimulated, wrong: &d.wrong}, err
}

func (d *device) queueSimulated(s driver.Stream, addr, bytes uint64, write bool, body func([]byte)) error {
	if write {
		return d.sim.Write(s, addr, bytes, body)
	}
	return d.sim.Read(s, addr, bytes, body)
}

// A moduleWatch sees that no module is unloaded while its kernels may run.
type moduleWatch struct {
	*emulator
	user     sim.User
	early    *atomic.Bool
	launches sync.Map // the sim.Moment of each driver.Module
}

func (m *moduleWatch) Launch(f driver.Function, shape driver.Shape, params []byte, s driver.Stream) error {
	err := m.emulator.Launch(f, shape, params, s)
	now, momentErr := m.user.Moment(s)
	module := driver.Module(f - f%moduleStep)
	earlier, _ := m.launches.LoadOrStore(module, sim.Moment{})
	m.launches.Store(module, now.Join(earlier.(sim.Moment)))
	return errors.Join(err, momentErr)
}

func (m *moduleWatch) UnloadModule(module driver.Module) error {
	if last, ok := m.launches.LoadAndDelete(module); ok && !last.(sim.Moment).Known() && m.Fault() == nil {
		m.early.Store(true)
	}
	return nil
}

func (m *simulation) verdict() error {
	if m.unloadedEarly.Load() {
		return errors.New("a module was unloaded while its kernels may be running")
	}
	return m.Err()
}

// waits counts the times that the host has blocked in the driver.
func (m *simulation) waits() int {
	waits := m.Calls("SynchronizeEvent", "SynchronizeStream") - m.excusedWaits
	if !m.waitsWhenShort {
		waits += m.Calls(sim.BusyFree)
	}
	return waits
}
