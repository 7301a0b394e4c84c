//go:build !cgo

package cuda

import "github.com/ebitengine/purego"

// call copies the arguments to a scratch, because purego would move them to the heap.
func (p *proc) call(args ...uintptr) result {
	s := borrow()
	s.words = append(s.words[:0], args...)
	r, _, _ := purego.SyscallN(p.addr, s.words...)
	s.release()
	return result(r)
}

// ask makes a call that takes one argument and gives one answer.
func (p *proc) ask(subject uintptr) (cell, result) {
	out := borrow()
	defer out.release()
	r := p.call(subject, out.cells[0].addr())
	return out.cells[0], r
}
