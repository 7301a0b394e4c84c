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
			m := sim.New(sim.Config{Seed: seed, Lazy: seed == 0})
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
