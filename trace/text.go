package trace

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrTooLarge reports a trace over [MaxBytes].
var ErrTooLarge = fmt.Errorf("the trace is over the limit of %d MiB; record a shorter run", MaxBytes>>20)

const gzipMagic = "\x1f\x8b"

// unpack returns a file's bytes, and whether its compressed stream broke off. Taking it all in
// before parsing is what refuses an oversized file quickly.
func unpack(r io.Reader) (file []byte, cutShort bool, err error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(len(gzipMagic)); string(magic) == gzipMagic {
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, false, fmt.Errorf("reading the gzip header: %w", err)
		}
	}
	file, err = io.ReadAll(io.LimitReader(r, MaxBytes+1))
	cutShort = errors.Is(err, io.ErrUnexpectedEOF)
	if err != nil && !cutShort {
		return nil, false, err
	}
	if len(file) > MaxBytes {
		return nil, false, ErrTooLarge
	}
	return file, cutShort, nil
}

// decodeText returns a file as UTF-8 with LF line ends.
func decodeText(file []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), file)
	if err != nil {
		return nil, err
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), nil
}
