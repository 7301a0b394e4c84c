// Package record writes a pool's allocations as a trace, in the format that package trace reads.
package record

import (
	"bufio"
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// flushAfter bounds what a crash can lose.
const flushAfter = 50 * time.Millisecond

// ErrBusy means that another recording, of any process, has the file.
var ErrBusy = errors.New("another pool is recording to it")

// Writer is one recording. It is safe for concurrent use.
type Writer struct {
	mu       sync.Mutex
	file     *os.File // nil once closed
	rows     *csv.Writer
	flushing bool
	lastID   int
	live     map[uint64]block // by address
}

type block struct {
	id     int
	bytes  uint64
	stream uint64
}

// Create starts a recording in place of whatever the file held.
func Create(path string) (*Writer, error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o666) //nolint:gosec // the user's own file
	if err != nil {
		return nil, err
	}
	if errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, ErrBusy), file.Close())
	}
	_ = file.Truncate(0) // a pipe cannot be, and need not be
	if _, err := file.WriteString("# gpupool trace 1 (recorded)\nop,id,bytes,stream,label\n"); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Writer{file: file, rows: csv.NewWriter(bufio.NewWriterSize(file, 64<<10)), live: map[uint64]block{}}, nil
}

// Writes reports whether path names the recording's file.
func (w *Writer) Writes(path string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	ours, _ := w.file.Stat()
	theirs, _ := os.Stat(path)
	return os.SameFile(ours, theirs)
}

// Alloc notes a new block.
func (w *Writer) Alloc(addr, bytes, stream uint64, label string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lastID++
	w.live[addr] = block{w.lastID, bytes, stream}
	w.write("alloc", w.live[addr], label)
}

// Free notes the end of a block: on a stream, or with zero, on the one that allocated it. A block
// that is older than the recording is left out.
func (w *Writer) Free(addr, stream uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if b, ok := w.live[addr]; ok {
		delete(w.live, addr)
		b.stream = cmp.Or(stream, b.stream)
		w.write("free", b, "")
	}
}

func (w *Writer) write(op string, b block, label string) {
	if w.file == nil {
		return
	}
	// An error sticks, and Close reports it.
	_ = w.rows.Write([]string{op, strconv.Itoa(b.id), strconv.FormatUint(b.bytes, 10), strconv.FormatUint(b.stream, 10), label})
	if !w.flushing {
		w.flushing = true
		time.AfterFunc(flushAfter, w.flush)
	}
}

func (w *Writer) flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.flushing = false
	w.rows.Flush()
}

// Close ends the recording, and reports the first error that writing met.
func (w *Writer) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	_ = w.rows.Write([]string{"# end"}) // without it, a reader knows that the program died
	w.rows.Flush()
	file := w.file
	w.file = nil
	return cmp.Or(w.rows.Error(), file.Close())
}
