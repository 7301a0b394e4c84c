package core

import (
	"cmp"
	"runtime"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// Upload writes data to the buffer from the element at offset on, in the stream's order. data is
// the caller's again when the call returns, which is at once unless staging is at its limit.
//
//gpupool:optional offset
func (b Buffer) Upload(data []byte, stream Stream, offset int) error {
	g, err := stream.begin()
	if err != nil {
		return err
	}
	to, err := g.claim(b, intent{write: true, transfer: true})
	var addr uint64
	if err = cmp.Or(err, g.lane.refuseCapture("uploading")); err == nil {
		addr, err = to.locate(offset, len(data))
	}
	if err := g.awaitOrCancel(err); err != nil {
		return err
	}
	err = g.lane.inPieces(data, addr, (*lane).uploadPiece)
	return cmp.Or(classify(err), g.release(exact))
}

// Download waits for the last write, and fills out from the element at offset on.
//
//gpupool:out out
//gpupool:optional offset
//gpupool:blocking
func (b Buffer) Download(out []byte, offset int) error {
	g, err := b.onHost()
	if err != nil {
		return err
	}
	from, err := g.claim(b, intent{transfer: true})
	var addr uint64
	if err == nil {
		addr, err = from.locate(offset, len(out))
	}
	if err := g.awaitOrCancel(err); err != nil {
		return err
	}
	if from.memory == MemoryPinned || len(out) == 0 {
		copy(out, hostBytes(addr, uint64(len(out))))
		g.finish(nil)
		return nil
	}
	l, err := g.lane.pool.transferLane()
	if err != nil {
		g.cancel()
		return err
	}
	defer l.leave()
	if err = l.inPieces(out, addr, (*lane).downloadPiece); err != nil {
		g.after = g.after.With(l.line.Next()) // a copy may still be under way
	}
	g.finish(g.after)
	return classify(err)
}

// locate returns the address of a run of bytes that begins at an element.
func (r region) locate(offset, bytes int) (uint64, error) {
	if bytes%r.elementBytes != 0 {
		return 0, fail(ErrInvalidArgument, "%d bytes are not a whole number of %d-byte elements", bytes, r.elementBytes)
	}
	return r.addr + uint64(offset*r.elementBytes), Range{offset, bytes / r.elementBytes}.within(r.count)
}

// transferLane returns, held, the stream that downloads run on. It waits for nothing else, so no
// download is held up by another's writer.
func (p *pool) transferLane() (*lane, error) {
	p.mu.Lock()
	l := p.transfer
	p.mu.Unlock()
	if l != nil && l.hold() {
		return l, nil
	}
	l, err := p.newOwnLane()
	if err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.transfer == nil && !p.closed.Load() {
		p.transfer = l
		l.hold()
	}
	return l, nil
}

// inPieces moves data through staging. One thread cannot copy as fast as the bus, so a large
// transfer is shared among several, and the device works on one piece while they fill others.
func (l *lane) inPieces(data []byte, addr uint64, move func(*lane, []byte, uint64) error) error {
	const (
		minPiece, maxPiece, piecesWanted = 128 << 10, 2 << 20, 16
		bytesPerThread, maxThreads       = 512 << 10, 12
	)
	piece := int(ranges.AlignUp(uint64(min(max(len(data)/piecesWanted, minPiece), maxPiece)), ranges.Unit))
	piece = min(piece, int(ranges.AlignDown(l.pool.staging.limit/4, ranges.Unit)))
	if len(data) >= 2*bytesPerThread {
		return l.inParallel(data, addr, piece, min(len(data)/bytesPerThread, runtime.GOMAXPROCS(0), maxThreads), move)
	}
	for from := 0; from < len(data); from += piece {
		if err := move(l, data[from:min(from+piece, len(data))], addr+uint64(from)); err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) inParallel(data []byte, addr uint64, piece, threads int, move func(*lane, []byte, uint64) error) error {
	var (
		helpers errgroup.Group
		next    atomic.Int64
	)
	work := func() error {
		for {
			from := int(next.Add(int64(piece))) - piece
			if from >= len(data) {
				return nil
			}
			if err := move(l, data[from:min(from+piece, len(data))], addr+uint64(from)); err != nil {
				next.Store(int64(len(data)))
				return err
			}
		}
	}
	for range threads - 1 {
		helpers.Go(work)
	}
	return cmp.Or(work(), helpers.Wait())
}

// borrow returns room in a chunk that is lent to the caller.
func (l *lane) borrow(bytes uint64) (c *chunk, host uint64, err error) {
	if c, err = l.pool.staging.open(l, bytes, 0, true); err != nil {
		return nil, 0, err
	}
	offset, _ := c.take(bytes, ranges.Unit)
	return c, c.host.Addr() + offset, nil
}

func (l *lane) uploadPiece(data []byte, addr uint64) error {
	bytes := uint64(len(data))
	c, host, err := l.borrow(bytes)
	if err != nil {
		return err
	}
	defer l.pool.staging.park(l, c, true)
	copy(hostBytes(host, bytes), data)
	if err := l.pool.device.Copy(addr, host, bytes, l.stream); err != nil {
		return err
	}
	// The guard's release records this, unless the next piece needs the room first.
	copied, err := l.line.Position()
	c.after = c.after.With(copied)
	return err
}

func (l *lane) downloadPiece(out []byte, addr uint64) error {
	bytes := uint64(len(out))
	c, host, err := l.borrow(bytes)
	if err != nil {
		return err
	}
	defer l.pool.staging.park(l, c, true)
	if err := l.pool.device.Copy(host, addr, bytes, l.stream); err != nil {
		return err
	}
	copied := l.line.Next()
	c.after = c.after.With(copied)
	if err := copied.Wait(); err != nil {
		return err
	}
	copy(out, hostBytes(host, bytes))
	return nil
}
