package core

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/fence"
	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Ordinary memory crosses the bus through staging, in two levels of pipeline. A transfer is cut
// into pieces, each of which has one chunk and one thread: a thread cannot copy as fast as the bus.
// A piece is cut into slices, so that the device copies one while the thread copies the next.
const (
	minPiece, maxPiece, maxThreads = 512 << 10, 2 << 20, 12
	// parallelFrom is the size that takes longer than waking other threads.
	parallelFrom        = 2 << 20
	minSlice, maxSlices = 32 << 10, 8
)

// A direction moves one piece between the host's memory and addr, through staging at host.
type direction func(l *lane, c *chunk, piece []byte, host, addr uint64) error

func (l *lane) transfer(data []byte, addr uint64, move direction) error {
	const chunksUnderLimit = 4
	piece := min(maxPiece, int(ranges.AlignDown(l.pool.staging.limit/chunksUnderLimit, ranges.Unit)))
	if len(data) >= parallelFrom {
		if threads := min(len(data)/minPiece, runtime.GOMAXPROCS(0), maxThreads); threads > 1 {
			piece = min(piece, max(int(ranges.AlignDown(uint64(len(data)/(2*threads)), minPiece)), minPiece))
			return (&crew{lane: l, data: data, addr: addr, piece: piece, move: move}).run(threads)
		}
	}
	for from := 0; from < len(data); from += piece {
		if err := l.movePiece(data[from:min(from+piece, len(data))], addr+uint64(from), move); err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) movePiece(piece []byte, addr uint64, move direction) error {
	c, err := l.pool.staging.open(l, uint64(len(piece)), 0, true)
	if err != nil {
		return err
	}
	offset, _ := c.take(uint64(len(piece)), ranges.Unit)
	err = move(l, c, piece, c.host.Addr()+offset, addr)
	l.pool.staging.park(l, c, true)
	return err
}

func sliceBytes(piece []byte) int {
	const usualSlices = 4 // each costs a call to the driver
	return int(ranges.AlignUp(uint64(max(min(len(piece)/usualSlices, maxPiece/maxSlices), minSlice)), ranges.Unit))
}

func upward(l *lane, c *chunk, piece []byte, host, addr uint64) (err error) {
	for at, step := 0, sliceBytes(piece); at < len(piece) && err == nil; at += step {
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

func downward(l *lane, c *chunk, piece []byte, host, addr uint64) (err error) {
	step, copies := sliceBytes(piece), make([]fence.Fence, 0, maxSlices+1)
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
	failed atomic.Pointer[error]
}

func (c *crew) run(threads int) error {
	c.left.Add((len(c.data) + c.piece - 1) / c.piece)
	for range threads - 1 {
		go c.work()
	}
	c.work()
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
			if err := c.lane.movePiece(c.data[from:min(from+c.piece, len(c.data))], c.addr+uint64(from), c.move); err != nil {
				c.fail(err)
			}
		}
		c.left.Done()
	}
}

func (c *crew) fail(err error) { c.failed.CompareAndSwap(nil, &err) }
