package core

import "cmp"

// Upload writes data to the buffer from the element at offset on, in the stream's order. data is
// the caller's again when the call returns, which is at once unless staging or pinned memory is at its limit.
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
	err = g.lane.transfer(data, addr, upward)
	return cmp.Or(classify(err), g.release(exact|sameCall))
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
	if err = l.transfer(out, addr, downward); err != nil {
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
