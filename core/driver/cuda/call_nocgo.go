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
