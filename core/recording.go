package core

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/gpupool/gpupool/core/internal/record"
)

// StartRecording writes each later allocation and free of device memory to a file, as a trace
// that `gpupool replay` and `gpupool view` read. It ends any earlier recording of the pool.
//
// With GPUPOOL_TRACE=FILE in the environment, every pool records from its start.
func (p Pool) StartRecording(path string) error {
	l, err := p.enter()
	if err != nil {
		return err
	}
	defer l.leave()
	if old := l.pool.recording.Load(); old != nil && old.Writes(path) {
		_ = l.pool.recordTo(nil) // what it wrote is about to go
	}
	w, err := record.Create(path)
	if err != nil {
		return fail(ErrInvalidArgument, "cannot record a trace: %v", err)
	}
	return l.pool.recordTo(w)
}

// StopRecording ends the pool's recording, if there is one, and reports any failure to write it.
func (p Pool) StopRecording() error {
	drainDiscards()
	state, err := pools.get(p)
	if err != nil {
		return err
	}
	state.settleFrameworks()
	return state.recordTo(nil)
}

func (p *pool) recordTo(w *record.Writer) error {
	if old := p.recording.Swap(w); old != nil {
		if err := old.Close(); err != nil {
			return fail(ErrInvalidArgument, "the trace is incomplete: %v", err)
		}
	}
	return nil
}

// tracesNamed counts the files that GPUPOOL_TRACE has named in this process.
var tracesNamed atomic.Int64

// recordingFromEnvironment gives each pool a file of its own: FILE.csv, FILE-2.csv and so on,
// past those that other processes are writing.
func recordingFromEnvironment() (*record.Writer, error) {
	given := os.Getenv("GPUPOOL_TRACE")
	if given == "" {
		return nil, nil
	}
	for {
		path := given
		if n := tracesNamed.Add(1); n > 1 {
			extension := filepath.Ext(given)
			path = strings.TrimSuffix(given, extension) + "-" + strconv.FormatInt(n, 10) + extension
		}
		w, err := record.Create(path)
		if err == nil {
			return w, nil
		}
		if !errors.Is(err, record.ErrBusy) {
			return nil, fail(ErrInvalidArgument, "GPUPOOL_TRACE: %v", err)
		}
	}
}

func (l *lane) recordAlloc(addr, bytes uint64, label string) {
	if w := l.pool.recording.Load(); w != nil {
		w.Alloc(addr, bytes, l.base().number, label)
	}
}

// recordFree comes before the memory is freed, or its address could be allocated again first.
func (l *lane) recordFree(addr uint64) {
	if w := l.pool.recording.Load(); w != nil {
		w.Free(addr, l.base().number)
	}
}

func endRecordings() {
	pools.each(func(_ Pool, p *pool) { _ = p.recordTo(nil) }) // nobody is left to tell
}
