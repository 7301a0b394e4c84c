package roster_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/internal/roster"
)

type item struct{ place roster.Place[item] }

func TestQueueHoldsEachItemOnceInOrder(t *testing.T) {
	var q roster.Queue[item]
	a, b, c := new(item), new(item), new(item)
	for _, it := range []*item{a, b, a, c} {
		q.Add(&it.place, it)
	}
	q.Remove(&b.place)
	q.Remove(&b.place)
	q.Add(&b.place, b)
	for it := range q.Drain {
		q.Add(&it.place, it) // and Drain still ends
	}
	require.True(t, slices.Equal([]*item{a, c, b}, slices.Collect(q.Drain)))
	require.Zero(t, q.Len())
}
