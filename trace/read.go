package trace

import (
	"bytes"
	"fmt"
	"io"
	"os"
)

// ReadFile is [Read] for a named file. Its errors name the file.
func ReadFile(path string) ([]*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > MaxBytes {
		return nil, fmt.Errorf("%s: %w", path, ErrTooLarge)
	}
	traces, err := Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return traces, nil
}

// Read parses a trace, an RMM log or a PyTorch memory snapshot, plain or gzipped, in time and
// memory linear in its size. A snapshot gives a trace for each GPU that it used, and any other
// file gives one. An error gives the place and the cause.
func Read(r io.Reader) ([]*Trace, error) {
	file, cutShort, err := unpack(r)
	switch {
	case err != nil:
		return nil, err
	case bytes.HasPrefix(file, []byte(pickleMagic)):
		return readSnapshot(file)
	}
	t, err := readTable(file, cutShort)
	if err != nil {
		return nil, err
	}
	return []*Trace{t}, nil
}
