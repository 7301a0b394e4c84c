package gate

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestOnlyTheHolderPassesUntilItOpens(t *testing.T) {
	var (
		g      Gate
		opened atomic.Bool
	)
	turn := g.Shut(time.Hour)
	waited := make(chan bool)
	go func() {
		g.Pass(nil)
		waited <- opened.Load()
	}()
	for range 100 {
		g.Pass(turn)
		runtime.Gosched()
	}
	require.True(t, g.Holds(turn))
	opened.Store(true)
	g.Open(turn)
	require.True(t, <-waited)
	require.True(t, g.IsOpen())
}

func TestALapsedTurnEndsOnlyWhenSomeoneWantsToPass(t *testing.T) {
	var g Gate
	lapsed := g.Shut(0)
	g.Pass(lapsed)
	require.True(t, g.Holds(lapsed))

	next := g.Shut(time.Hour)
	require.False(t, g.Holds(lapsed))
	g.Open(lapsed)
	require.True(t, g.Holds(next))
	require.False(t, g.Holds(nil))
}
