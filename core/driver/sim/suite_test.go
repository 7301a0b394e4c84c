package sim_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
	"github.com/gpupool/gpupool/core/driver/drivertest"
	"github.com/gpupool/gpupool/core/driver/sim"
)

func TestSuite(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			m := sim.New(sim.Config{Seed: seed, Lazy: seed == 0, NoVirtualMemory: seed%4 == 3, NoContextEvents: seed%4 == 2})
			drivertest.Run(t, func(t *testing.T, ordinal int) (driver.Device, drivertest.User) {
				d, err := m.Open(ordinal)
				require.NoError(t, err)
				return d, d.User()
			})
			require.NoError(t, m.Err())
			require.Zero(t, m.Live())
		})
	}
}

func TestBoundsOnAddressesAndMemory(t *testing.T) {
	const granule = 64 << 10
	m := sim.New(sim.Config{
		CapacityBytes: 4 * granule, UnreportedBytes: 3 * granule,
		AddressBytes: 5 * granule, ReservationBytes: 3 * granule,
	})
	d, err := m.Open(0)
	require.NoError(t, err)
	for _, step := range []struct {
		granules uint64
		want     error
	}{{4, driver.ErrOutOfMemory}, {3, nil}, {3, driver.ErrOutOfMemory}, {2, nil}} {
		_, err := d.Reserve(step.granules*granule, 0)
		require.ErrorIs(t, err, step.want)
	}

	free, err := d.FreeBytes()
	require.NoError(t, err)
	require.EqualValues(t, granule, free)
	_, err = d.AllocWhole(4 * granule)
	require.NoError(t, err)
	_, err = d.CreatePage(granule)
	require.ErrorIs(t, err, driver.ErrOutOfMemory)
	require.Equal(t, sim.Resources{Devices: 1, Reservations: 2, ReservedBytes: 5 * granule, Wholes: 1, WholeBytes: 4 * granule}, m.Live())
}
