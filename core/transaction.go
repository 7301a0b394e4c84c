package core

import (
	"sync"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
	"github.com/gpupool/gpupool/core/internal/watch"
)

// Transaction is an open claim on staging memory for one stream: pinned host bytes, each with a
// device twin. Allocate, fill the host side, flush, launch the work that reads it, and end.
type Transaction Handle

// StageOptions are the settings of a transaction.
type StageOptions struct {
	// Mapped skips the copy: kernels read the pinned bytes over the bus. It suits data that is
	// small and read once.
	Mapped bool
}

// Staged is a pair of addresses, good until its transaction ends.
type Staged struct {
	// Host is where the caller writes.
	Host Ptr
	// Device is where work queued after the flush reads.
	Device Ptr
}

var transactions = newTable[Transaction, transaction](transactionKind)

type transaction struct {
	sync.Mutex
	lane   *lane // held
	mapped bool
	chunks []*chunk // the last has the room
	after  fence.Set
}

// Stage opens a transaction on the stream. Several may be open at once.
//
//gpupool:parent p stream
func (p Pool) Stage(stream Stream, options StageOptions) (Transaction, error) {
	l, err := p.enterStream(stream)
	if err != nil {
		return 0, err
	}
	if err := l.refuseCapture("staging"); err != nil {
		l.leave()
		return 0, err
	}
	slot, err := transactions.add(l.shard())
	if err != nil {
		l.leave()
		return 0, err
	}
	slot.Value.lane, slot.Value.mapped = l, options.Mapped
	slot.Tag(uint8(l.watch))
	return Transaction(slot.Publish()), nil
}

// Alloc returns room for bytes on both sides, at a multiple of align: a power of two up to 256,
// or zero for 16. At the staging limit it waits for ended transactions, and fails if there are none.
//
//gpupool:optional align
func (t Transaction) Alloc(bytes, align int) (Staged, error) {
	state, err := lock(transactions, t)
	if err != nil {
		return Staged{}, err
	}
	defer state.Unlock()
	return state.alloc(t, bytes, align)
}

// Put is [Transaction.Alloc] filled with a copy of data. It returns the device address.
//
//gpupool:optional align
func (t Transaction) Put(data []byte, align int) (Ptr, error) {
	state, err := lock(transactions, t)
	if err != nil {
		return 0, err
	}
	defer state.Unlock()
	pair, err := state.alloc(t, len(data), align)
	if pair.Host != 0 {
		copy(hostBytes(uint64(pair.Host), uint64(len(data))), data)
	}
	return pair.Device, err
}

func (t *transaction) alloc(h Transaction, size, align int) (Staged, error) {
	const usualAlign = 16
	bytes, err := byteSize(size, 1)
	if err != nil {
		return Staged{}, err
	}
	aligned, err := alignment(align, usualAlign, ranges.Unit)
	if bytes == 0 || err != nil {
		return Staged{}, err
	}
	if err := t.lane.pool.device.Fault(); err != nil {
		return Staged{}, classify(err)
	}
	for {
		if last := len(t.chunks) - 1; last >= 0 {
			c := t.chunks[last]
			if offset, ok := c.take(bytes, aligned); ok {
				device := c.twin.Addr()
				if t.mapped {
					device = c.host.Addr()
				}
				return Staged{Host: Ptr(c.host.Addr() + offset), Device: Ptr(device + offset)}, nil
			}
		}
		if err := t.addChunk(h, bytes); err != nil {
			return Staged{}, err
		}
	}
}

// addChunk lets go of the lock, since it may wait, and the ladder may end the transaction.
func (t *transaction) addChunk(h Transaction, bytes uint64) error {
	var outgrown uint64
	for _, c := range t.chunks {
		if c.size <= maxChunk {
			outgrown += c.used - c.opened
		}
	}
	l, mapped := t.lane, t.mapped
	l.hold()
	defer l.leave()
	t.Unlock()
	c, err := l.openChunk(bytes, outgrown, mapped)
	t.Lock()
	if err != nil {
		return err
	}
	if transactions.Get(uint64(h)) == nil {
		l.pool.staging.retire(c)
		return transactions.refuse(h)
	}
	t.chunks = append(t.chunks, c)
	return nil
}

func (l *lane) openChunk(bytes, outgrown uint64, mapped bool) (*chunk, error) {
	c, err := l.pool.staging.open(l, bytes, outgrown, false)
	if err != nil {
		return nil, err
	}
	if !mapped && c.twin.Addr() == 0 {
		if c.twin, err = l.allocDevice(c.size, ranges.Unit); err != nil {
			l.pool.staging.retire(c)
			return nil, err
		}
		c.after = c.after.With(c.twin.Inherited())
	}
	c.opened = c.used
	return c, nil
}

// Flush queues the copy of what was allocated since the last flush: one copy for each chunk,
// however many pairs it holds. Those host bytes must not change afterwards.
//
//gpupool:vouched
func (t Transaction) Flush() error {
	t, vouched := watch.Strip(t)
	state, err := lock(transactions, t)
	if err != nil {
		return err
	}
	defer state.Unlock()
	l := state.lane
	if state.mapped {
		return nil
	}
	if !vouched {
		if c, err := l.inCapture(); c != nil {
			defer c.leave()
			return c.refuseCapture("staging")
		} else if err != nil {
			return err
		}
	}
	for _, c := range state.chunks {
		if from := c.flushed; from < c.used {
			if err := l.pool.device.Copy(c.twin.Addr()+from, c.host.Addr()+from, c.used-from, l.stream); err != nil {
				return classify(err)
			}
			c.flushed = c.used
		}
	}
	return nil
}

// End gives the memory back, for reuse after the work that the stream has been given by now. It
// does not flush.
//
//gpupool:destructor
//gpupool:vouched
func (t Transaction) End() error {
	t, how := vouchedFor(t, lazy)
	return t.end(how)
}

func (t Transaction) end(how fencing) error {
	slot := transactions.Get(uint64(t))
	if slot == nil || !slot.End(uint64(t)) {
		return transactions.refuseClose(t)
	}
	state := &slot.Value
	state.Lock()
	l := state.lane
	var err error
	if len(state.chunks) > 0 {
		state.after, _, err = l.fenceOff(state.after, how)
	}
	for _, c := range state.chunks {
		c.after = c.after.Union(state.after)
		l.pool.staging.park(l, c, false)
	}
	clear(state.chunks)
	state.lane, state.chunks, state.after = nil, state.chunks[:0], state.after.Emptied()
	state.Unlock()
	transactions.Recycle(slot)
	l.leave()
	return classifyRelease(err)
}
