package proof

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

const threads = 64

// A crowd is one pool that many threads use at once, on a stream each.
type crowd struct {
	*device
	machine *sim.Machine // nil on a real device
	// shared are buffers that all contend for. Each holds one run of step zero, of any value.
	shared []core.Buffer
	arena  core.Arena
	rounds atomic.Int64
}

// eachCrowd runs a test on the simulator, which checks order, and on the real device, whose driver
// has no one lock to hide the pool's races behind.
func eachCrowd(t *testing.T, repeats int, test func(*testing.T, *crowd)) {
	t.Run("simulated", func(t *testing.T) {
		for seed := range uint64(repeats) {
			c := simulatedCrowd(t, sim.Config{Seed: seed})
			test(t, c)
			c.finish(t)
		}
	})
	t.Run("real", func(t *testing.T) {
		d := realDevice(t)
		for range repeats {
			c := newCrowd(t, d, openReal(t, d))
			test(t, c)
			c.finish(t)
		}
	})
}

func simulatedCrowd(t *testing.T, config sim.Config) *crowd {
	t.Helper()
	machine := sim.New(config)
	t.Cleanup(func() { require.NoError(t, machine.Close()) })
	d, pools, err := simulatedDevice(machine, 0)
	require.NoError(t, err)
	c := newCrowd(t, d, pools)
	c.machine = machine
	return c
}

func newCrowd(t *testing.T, d *device, pools driver.Device) *crowd {
	t.Helper()
	require.NoError(t, d.openPool(pools, core.PoolOptions{Limit: 64 << 20, StagingLimit: 4 << 20}))
	c := &crowd{device: d, shared: make([]core.Buffer, 8)}
	s, err := d.pool.NewStream()
	require.NoError(t, err)
	c.arena, err = d.pool.Arena(1<<20, core.ArenaOptions{})
	require.NoError(t, err)
	for i := range c.shared {
		c.shared[i], err = c.arena.Alloc(256<<i, wordBytes, core.AccessReadWrite)
		require.NoError(t, err)
		require.NoError(t, c.shared[i].Fill([]byte{0}, s))
	}
	require.NoError(t, s.Close())
	return c
}

// finish closes the pool, and checks that all went in order and nothing is left.
func (c *crowd) finish(t *testing.T) {
	t.Helper()
	require.NoError(t, c.pool.Close())
	require.True(t, c.awaitClosed(c.machine), "the pool never let go of its device")
	require.NoError(t, c.verdict())
	if c.machine != nil {
		require.NoError(t, c.machine.Err())
		require.Equal(t, sim.Resources{Devices: 1}, c.machine.Live())
	}
}

// A member is one thread of a crowd.
type member struct {
	*crowd
	dice   *rand.Rand
	stream core.Stream
	raw    driver.Stream
}

func (c *crowd) join(seed int) (*member, error) {
	s, err := c.pool.NewStream()
	if err != nil {
		return nil, err
	}
	raw, err := s.Handle()
	return &member{c, rand.New(rand.NewPCG(uint64(seed), 0)), s, driver.Stream(raw)}, err
}

var chores = []func(*member) error{
	(*member).useBlock, (*member).useBlock, (*member).useBlock, (*member).useShared, (*member).useShared,
	(*member).roundTrip, (*member).stage, (*member).useArena, (*member).disturb,
	(*member).useParts, (*member).useWrapped, (*member).exportShared,
}

// round does one chore. Others may hold the buffers or the memory that it needs.
func (m *member) round() error {
	m.rounds.Add(1)
	err := chores[m.dice.IntN(len(chores))](m)
	if errors.Is(err, core.ErrConflict) || errors.Is(err, core.ErrOutOfMemory) {
		return nil
	}
	return err
}

func (m *member) words() int {
	if m.dice.IntN(16) == 0 {
		return 1 + m.dice.IntN(6<<20/wordBytes)
	}
	return 1 + m.dice.IntN(4<<10)
}

// paintAndCheck works on the end of so many words, which is enough for the simulator to see.
func (m *member) paintAndCheck(addr core.Ptr, words int) error {
	r := run{max(words-256, 0), words, m.dice.Uint32(), 1}
	var err error
	if m.sim != nil {
		err = m.sim.Touch(m.raw, uint64(addr), uint64(words*wordBytes), true)
	}
	return errors.Join(err, m.launch(paint, m.raw, uint64(addr), r, 0), m.launch(check, m.raw, uint64(addr), r, 0))
}

func (m *member) useBlock() (err error) {
	// Only a guard or a transaction keeps the stream and the block from a racing Close.
	hold, err := m.pool.Stage(m.stream, core.StageOptions{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, hold.End()) }()
	words := m.words()
	ptr, err := m.pool.AllocRaw(words*wordBytes, m.stream)
	if err != nil {
		return err
	}
	if err := m.paintAndCheck(ptr, words); err != nil {
		return err
	}
	if m.dice.IntN(16) == 0 {
		return m.pool.FreeRaw(ptr, 0)
	}
	return m.pool.FreeRaw(ptr, m.stream)
}

func (m *member) useShared() error {
	b := m.shared[m.dice.IntN(len(m.shared))]
	if m.dice.IntN(2) == 0 {
		return b.Fill([]byte{byte(m.dice.Uint32())}, m.stream)
	}
	words, err := core.Array[uint32]{Buffer: b}.Download()
	for _, word := range words {
		if word != words[0] {
			return fmt.Errorf("a shared buffer is torn: it has both %#x and %#x", words[0], word)
		}
	}
	return err
}

func (m *member) roundTrip() error {
	r := run{0, m.words()/2 + 1, m.dice.Uint32(), 1}
	b, err := m.pool.Alloc(r.words(), wordBytes, m.stream, core.BufferOptions{Memory: core.Memory(m.dice.IntN(2))})
	if err != nil {
		return err
	}
	defer core.Discard(core.Handle(b))
	return m.sendAndFetch(b, r)
}

func (m *member) sendAndFetch(b core.Buffer, r run) error {
	data := make([]byte, r.bytes())
	r.encode(data)
	if err := b.Upload(data, m.stream, 0); err != nil {
		return err
	}
	clear(data)
	if err := b.Download(data, 0); err != nil {
		return err
	}
	return r.compare(0, data).err()
}

func (m *member) stage() (err error) {
	tx, err := m.pool.Stage(m.stream, core.StageOptions{Mapped: m.dice.IntN(2) == 0})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, tx.End()) }()
	r := run{0, 1 + m.dice.IntN(8<<10), m.dice.Uint32(), 1}
	pair, err := tx.Alloc(r.bytes(), 0)
	if err != nil {
		return err
	}
	return errors.Join(m.now(paint, uint64(pair.Host), r, true), tx.Flush(), m.launch(check, m.raw, uint64(pair.Device), r, 0))
}

func (m *member) useArena() error {
	r := run{0, 1 + m.dice.IntN(4<<10), m.dice.Uint32(), 1}
	b, err := m.arena.Alloc(r.words(), wordBytes, core.AccessReadWrite)
	if err != nil {
		return err
	}
	defer b.Close()
	g, err := b.Write(m.stream)
	if err != nil {
		return err
	}
	ptr, err := g.Ptr()
	if err = errors.Join(err, m.paintAndCheck(ptr, r.words()), g.Release()); err != nil {
		return err
	}
	return m.sendAndFetch(b, r)
}

// useParts works on half of a temporary.
func (m *member) useParts() (err error) {
	scope, err := m.pool.Scope(m.stream)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, scope.End()) }()
	r, parts := run{0, 1 + m.dice.IntN(4<<10), m.dice.Uint32(), 1}, make([]core.Buffer, 2)
	whole, err := scope.Alloc(2*r.words(), wordBytes, core.BufferOptions{})
	if err != nil {
		return err
	}
	if err := whole.Partition([]core.Range{{Count: r.words()}, {Offset: r.words(), Count: r.words()}}, parts); err != nil {
		return err
	}
	return m.sendAndFetch(parts[m.dice.IntN(2)], r)
}

// useWrapped puts a block under guards, and leaves it to the release notice to free it.
func (m *member) useWrapped() error {
	r := run{0, 1 + m.dice.IntN(4<<10), m.dice.Uint32(), 1}
	pool := m.pool
	ptr, err := pool.AllocRaw(r.bytes(), m.stream)
	if err != nil {
		return err
	}
	b, err := pool.Wrap(ptr, r.words(), wordBytes, m.stream, core.BufferOptions{}, func(error) {
		_ = pool.FreeRaw(ptr, 0) // the pool may have closed, and freed it
	})
	if err != nil {
		return err
	}
	defer core.Discard(core.Handle(b))
	return m.sendAndFetch(b, r)
}

// exportShared has a foreign stream read a shared buffer after the guard's release, and then die.
func (m *member) exportShared() (err error) {
	if m.user == nil {
		return nil
	}
	consumer, err := m.user.CreateStream()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.user.DestroyStream(consumer)) }()
	g, err := m.shared[m.dice.IntN(len(m.shared))].Read(m.stream)
	if err != nil {
		return err
	}
	ptr, ptrErr := g.Ptr()
	export, exportErr := g.Export(uintptr(consumer))
	defer core.Discard(core.Handle(export))
	if err := errors.Join(ptrErr, exportErr, g.Release()); err != nil || m.sim == nil {
		return err
	}
	return m.sim.Touch(consumer, uint64(ptr), wordBytes, false)
}

// disturb makes the calls that reach into every stream's state.
func (m *member) disturb() error {
	switch m.dice.IntN(8) {
	case 0:
		return m.pool.Trim()
	case 1, 2:
		return m.arena.Defrag(m.stream)
	case 3:
		return m.arena.Resize(512<<10+m.dice.IntN(1<<20), m.stream)
	case 4:
		return errorOf(m.pool.Stats())
	}
	next, err := m.join(m.dice.Int())
	if err == nil {
		err = m.stream.Close()
		*m = *next
	}
	return err
}

// work has each thread do rounds until it has done so many or one fails, and returns the failures.
func (c *crowd) work(rounds int) []error {
	var all sync.WaitGroup
	errs := make([]error, threads)
	for i := range threads {
		all.Go(func() {
			m, err := c.join(i)
			for n := 0; n < rounds && err == nil; n++ {
				err = m.round()
				runtime.Gosched()
			}
			errs[i] = err
		})
	}
	all.Wait()
	return errs
}

func TestLoadOfManyThreads(t *testing.T) {
	eachCrowd(t, 1, func(t *testing.T, c *crowd) {
		require.NoError(t, errors.Join(c.work(setting(t, "GPUPOOL_PROOF_ROUNDS", 100))...))
	})
}

func TestLoadRacesWithClose(t *testing.T) {
	roundsBefore := int64(0)
	eachCrowd(t, setting(t, "GPUPOOL_PROOF_ROUNDS", 100)/20, func(t *testing.T, c *crowd) {
		roundsBefore = (roundsBefore + 97) % 500
		var closers sync.WaitGroup
		for range 2 {
			closers.Go(func() {
				for c.rounds.Load() < roundsBefore {
					runtime.Gosched()
				}
				assert.NoError(t, c.pool.Close())
			})
		}
		for _, err := range c.work(math.MaxInt) {
			assert.ErrorIs(t, err, core.ErrInvalidHandle)
		}
		closers.Wait()
	})
}
