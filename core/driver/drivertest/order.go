package drivertest

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core/driver"
)

var orderScenarios = []scenario{
	{"HostFunctionsRunInOrder", hostFunctionsRunInOrder},
	{"UnrecordedEventHasPassed", unrecordedEventHasPassed},
	{"WaitOrdersStreams", waitOrdersStreams},
	{"WaitTakesTheEventAsItIs", waitTakesTheEventAsItIs},
	{"EventIgnoresLaterWork", eventIgnoresLaterWork},
	{"ContextEventCoversDestroyedStreams", contextEventCoversDestroyedStreams},
	{"SynchronizingCoversDestroyedStreams", synchronizingCoversDestroyedStreams},
	{"StreamIdentity", streamIdentity},
	{"LegacyStream", legacyStream},
	{"TwoDevices", twoDevices},
	{"ManyGoroutines", manyGoroutines},
}

// The race detector checks that seeing the event pass orders the test after the functions.
func hostFunctionsRunInOrder(r *rig) {
	s := r.stream()
	var got, want []int
	for i := range 100 {
		want = append(want, i)
		r.NoError(r.d.Enqueue(s, func() { got = append(got, i) }))
	}
	r.passes(r.mark(s))
	r.Equal(want, got)
}

func unrecordedEventHasPassed(r *rig) {
	e, s := r.event(), r.stream()
	r.True(must(r.d.Passed(e))(r))
	r.NoError(r.d.SynchronizeEvent(e))
	r.NoError(r.d.Wait(s, e))
	r.passes(r.mark(s))
}

// handOver has a stalled stream of one rig write what a stream of the other reads.
func handOver(from, to *rig, producer, consumer driver.Stream) {
	addr := from.memory(1)
	host, view := to.pinned(64)
	resume := from.stall(producer)
	from.fill(addr, 6, 64, producer)
	to.NoError(to.d.Wait(consumer, from.mark(producer)))
	to.NoError(to.d.Copy(host, addr, 64, consumer))
	copied := to.mark(consumer)
	to.isHeld(copied)
	resume()
	to.NoError(to.d.SynchronizeEvent(copied))
	to.Equal(repeated(6, 64), view)
}

func waitOrdersStreams(r *rig) { handOver(r, r, r.stream(), r.stream()) }

func waitTakesTheEventAsItIs(r *rig) {
	stalled, waiter, idle := r.stream(), r.stream(), r.stream()
	e := must(r.d.CreateEvent())(r)
	resume := r.stall(stalled)
	r.NoError(r.d.Record(e, stalled))
	r.NoError(r.d.Wait(waiter, e))
	r.NoError(r.d.Record(e, idle))
	r.passes(e)
	r.NoError(r.d.DestroyEvent(e))
	after := r.mark(waiter)
	r.isHeld(after)
	resume()
	r.passes(after)
}

func eventIgnoresLaterWork(r *rig) {
	s, waiter := r.stream(), r.stream()
	before := r.mark(s)
	r.stall(s)
	r.NoError(r.d.Wait(waiter, before))
	r.passes(r.mark(waiter))
	r.passes(before)
}

func contextEventCoversDestroyedStreams(r *rig) {
	if !r.d.Info().ContextEvents {
		r.ErrorIs(r.d.RecordContext(r.event()), driver.ErrUnsupported)
		return
	}
	host, view := r.pinned(64)
	doomed, all := must(r.d.CreateStream())(r), r.event()
	resume := r.stall(doomed)
	r.fill(host, 4, 64, doomed)
	r.NoError(r.d.DestroyStream(doomed))
	r.NoError(r.d.RecordContext(all))
	r.False(must(r.d.Passed(all))(r))
	resume()
	r.passes(all)
	r.Equal(repeated(4, 64), view)
}

func synchronizingCoversDestroyedStreams(r *rig) {
	host, view := r.pinned(64)
	clear(view)
	doomed := must(r.d.CreateStream())(r)
	resume := r.stall(doomed)
	r.fill(host, 4, 64, doomed)
	r.NoError(r.d.DestroyStream(doomed))
	time.AfterFunc(5*time.Millisecond, resume)
	r.NoError(r.d.SynchronizeContext())
	r.Equal(repeated(4, 64), view)
}

func streamIdentity(r *rig) {
	seen := map[uint64]bool{must(r.d.StreamID(driver.Legacy))(r): true}
	for range 50 {
		s := must(r.d.CreateStream())(r)
		id := must(r.d.StreamID(s))(r)
		r.False(seen[id], "id %d is used twice", id)
		seen[id] = true
		r.Equal(id, must(r.d.StreamID(s))(r))
		r.Equal(r.d.Info().Context, must(r.d.StreamContext(s))(r))
		r.Zero(must(r.d.Capture(s))(r))
		r.NoError(r.d.DestroyStream(s))
	}
}

// isHeld shows that created streams do not synchronize with the stalled legacy stream.
func legacyStream(r *rig) {
	r.Equal(must(r.d.StreamID(0))(r), must(r.d.StreamID(driver.Legacy))(r))
	r.Equal(r.d.Info().Context, must(r.d.StreamContext(driver.Legacy))(r))
	r.Zero(must(r.d.Capture(driver.Legacy))(r))
	handOver(r, r, driver.Legacy, r.stream())
	handOver(r, r, r.stream(), 0)
}

func twoDevices(r *rig) {
	r.memory(1) // which is there before the other device is opened
	other := newRig(r.t, r.open, 1)
	r.NotEqual(r.d.Info().Context, other.d.Info().Context)
	s := other.stream()
	r.Equal(other.d.Info().Context, must(r.d.StreamContext(s))(r))
	handOver(r, other, r.stream(), s)

	here, there := r.memory(1), other.memory(1)
	other.fill(there, 9, 64, s)
	r.NoError(other.d.Copy(here, there, 64, s))
	r.Equal(repeated(9, 64), other.download(here, 64, s))
}

func manyGoroutines(r *rig) {
	const goroutines, rounds, size = 8, 100, 256
	memory := r.memory(1)
	pinned, _ := r.pinned(goroutines * size)
	var group errgroup.Group
	for i := range uint64(goroutines) {
		producer, consumer, e := r.stream(), r.stream(), r.event()
		addr, host := memory+i*size, pinned+i*size
		group.Go(func() error {
			for round := range byte(rounds) {
				err := errors.Join(
					r.d.Fill(addr, uint32(round), 1, size, producer),
					r.d.Record(e, producer),
					r.d.Wait(consumer, e),
					r.d.Copy(host, addr, size, consumer),
					r.d.SynchronizeStream(consumer))
				if err != nil {
					return err
				}
				if got := Bytes(host, size); !bytes.Equal(got, repeated(round, size)) {
					return fmt.Errorf("round %d read %v", round, got)
				}
			}
			return nil
		})
	}
	r.NoError(group.Wait())
}
