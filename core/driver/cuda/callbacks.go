package cuda

import (
	"sync"

	"github.com/ebitengine/purego"
)

// callbackEntry is the one C function that the library calls back, since purego can make only a
// few and never frees them. Its argument is a ticket from the table.
var callbackEntry = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(ticket uintptr) {
		if fn := callbacks.take(ticket); fn != nil {
			fn()
		}
	})
})

var callbacks = callbackTable{pending: map[uintptr]func(){}}

type callbackTable struct {
	mu      sync.Mutex
	last    uintptr
	pending map[uintptr]func()
}

func (t *callbackTable) add(fn func()) (ticket uintptr) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last++
	t.pending[t.last] = fn
	return t.last
}

// take returns nil if the ticket was taken before.
func (t *callbackTable) take(ticket uintptr) func() {
	t.mu.Lock()
	defer t.mu.Unlock()
	fn := t.pending[ticket]
	delete(t.pending, ticket)
	return fn
}
