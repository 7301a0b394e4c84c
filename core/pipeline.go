package core

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Ordinary memory crosses the bus through staging, in pieces that each have one chunk. A thread
// cannot copy as fast as the bus, so a large transfer shares its pieces among several. A small
// piece is cut into slices, so that the device copies one while the thread copies the next.
const (
	minPiece, maxThreads = 512 << 10, 10
	// parallelFrom is the size that takes longer than waking other threads.
	parallelFrom = 2 << 20
	// Each slice costs a call to the driver.
	minSlice, maxSlices = 128 << 10, 8
)

// A direction moves one piece between the host's memory and addr.
type direction struct {
	// staged goes through staging at host.
	staged func(l *lane, c *chunk, piece []byte, step int, host, addr uint64) error
	// direct leaves it to the driver, which is slower and waits for the stream.
	direct func(l *lane, piece []byte, addr uint64) error
}

var (
	upward = direction{stageUp, func(l *lane, piece []byte, addr uint64) error {
		return l.pool.device.CopyFromHost(addr, piece, l.stream)
	}}
	downward = direction{stageDown, func(l *lane, piece []byte, addr uint64) error {
		return l.pool.device.CopyToHost(piece, addr, l.stream)
	}}
)

func (l *lane) transfer(data []byte, addr uint64, move direction) error {
	piece := int(l.pool.staging.largestChunk)
	if len(data) >= parallelFrom && runtime.GOMAXPROCS(0) > 1 {
		const piecesPerThread = 3
		// Threads wake one after another, so twice as many pay only for four times the bytes.
		threads := min(2+int(math.Sqrt(float64(len(data)>>20))), maxThreads, runtime.GOMAXPROCS(0))
		piece = min(piece, max(len(data)/(piecesPerThread*threads)&^(minPiece-1), minPiece))
		return (&crew{lane: l, data: data, addr: addr, piece: piece, move: move}).run(threads)
	}
	for from := 0; from < len(data); from += piece {
		next := data[from:min(from+piece, len(data))]
		slice := max(int(ranges.AlignUp(uint64(len(next)/maxSlices), minSlice)), minSlice)
		if err := l.movePiece(next, slice, addr+uint64(from), move); err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) movePiece(piece []byte, slice int, addr uint64, move direction) error {
	c, err := l.pool.staging.open(l, uint64(len(piece)), 0, true)
	if errors.Is(err, errStagingFull) {
		return move.direct(l, piece, addr)
	} else if err != nil {
		return err
	}
	offset, _ := c.take(uint64(len(piece)), ranges.Unit)
	err = move.staged(l, c, piece, slice, c.host.Addr()+offset, addr)
	l.pool.staging.park(l, c, true)
	return err
}

func stageUp(l *lane, c *chunk, piece []byte, step int, host, addr uint64) (err error) {
	for at := 0; at < len(piece) && err == nil; at += step {
		slice := piece[at:min(at+step, len(piece))]
		bytes := uint64(len(slice))
		copy(hostBytes(host+uint64(at), bytes), slice)
		err = l.pool.device.Copy(addr+uint64(at), host+uint64(at), bytes, l.stream)
	}
	copied := l.line.Next() // the guard's release records it
	if len(piece) >= minPiece || !l.line.Lasting() {
		copied, _ = l.line.Record() // the next pieces want to know; it is good even with an error
	}
	c.after = c.after.With(copied)
	return err
}

func stageDown(l *lane, c *chunk, piece []byte, step int, host, addr uint64) (err error) {
	copies := make([]fence.Fence, 0, maxSlices+1)
	for at := 0; at < len(piece) && err == nil; at += step {
		if err = l.pool.device.Copy(host+uint64(at), addr+uint64(at), uint64(min(step, len(piece)-at)), l.stream); err == nil {
			var copied fence.Fence
			copied, err = l.line.Record()
			copies, c.after = append(copies, copied), c.after.With(copied)
		}
	}
	for i := 0; i < len(copies) && err == nil; i++ {
		if err = copies[i].Wait(); err == nil {
			slice := piece[i*step : min((i+1)*step, len(piece))]
			copy(slice, hostBytes(host+uint64(i*step), uint64(len(slice))))
		}
	}
	return err
}

// A crew shares the pieces of one transfer among threads.
type crew struct {
	lane  *lane
	data  []byte
	addr  uint64
	piece int
	move  direction

	next atomic.Int64
	// left counts pieces, not helpers: one that wakes too late to find any is not waited for.
	left   sync.WaitGroup
	done   atomic.Int64
	failed atomic.Pointer[error]
}

func (c *crew) run(threads int) error {
	pieces := (len(c.data) + c.piece - 1) / c.piece
	c.left.Add(pieces)
	for range threads - 1 {
		go c.work()
	}
	c.work()
	const cheaperThanSleep = 200 * time.Microsecond
	for start := time.Now(); c.done.Load() < int64(pieces) && time.Since(start) < cheaperThanSleep; {
		continue
	}
	c.left.Wait()
	if err := c.failed.Load(); err != nil {
		return *err
	}
	return nil
}

func (c *crew) work() {
	for {
		from := int(c.next.Add(int64(c.piece))) - c.piece
		if from >= len(c.data) {
			return
		}
		if c.failed.Load() == nil {
			if err := c.lane.movePiece(c.data[from:min(from+c.piece, len(c.data))], c.piece, c.addr+uint64(from), c.move); err != nil {
				c.fail(err)
			}
		}
		c.left.Done()
		c.done.Add(1)
	}
}

func (c *crew) fail(err error) { c.failed.CompareAndSwap(nil, &err) }
