package sim_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/sim"
)

const granule = 4096

// rig has two streams, and one page that is mapped at both addr and alias.
type rig struct {
	*require.Assertions
	m           *sim.Machine
	d           *sim.Device
	user        sim.User
	a, b        driver.Stream
	page        driver.Page
	addr, alias uint64
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newRig(t testing.TB, config sim.Config) *rig {
	config.Granularity = granule
	r := &rig{Assertions: require.New(t), m: sim.New(config)}
	t.Cleanup(func() { r.NoError(r.m.Close()) })
	r.d = must(r.m.Open(0))
	r.user = r.d.User()
	r.a, r.b = must(r.d.CreateStream()), must(r.d.CreateStream())
	r.page, r.addr = must(r.d.CreatePage(granule)), must(r.d.Reserve(4*granule, 0))
	r.alias = r.addr + 2*granule
	r.NoError(r.d.Map(r.addr, granule, r.page))
	r.NoError(r.d.Map(r.alias, granule, r.page))
	return r
}

func (r *rig) write(s driver.Stream, addr, bytes uint64) { r.NoError(r.d.Fill(addr, 1, 1, bytes, s)) }

func (r *rig) read(s driver.Stream, addr, bytes uint64) {
	r.NoError(r.user.Read(s, addr, bytes, func([]byte) {}))
}

func (r *rig) mark(s driver.Stream) driver.Event {
	e := must(r.d.CreateEvent())
	r.NoError(r.d.Record(e, s))
	return e
}

func (r *rig) order(first, second driver.Stream) { r.NoError(r.d.Wait(second, r.mark(first))) }

// capturing returns a foreign stream that has begun a capture.
func (r *rig) capturing() driver.Stream {
	s := must(r.user.CreateStream())
	r.NoError(r.user.BeginCapture(s))
	return s
}

func second[T any](_ T, err error) error { return err }
