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
var ErrTooLarge = fmt.Errorf("the trace is over the limit of %d MiB; replay its first part", MaxBytes>>20)

const gzipMagic = "\x1f\x8b"

// readText returns a file as UTF-8 with LF line ends, and whether its compressed stream broke
// off. Taking it all in before parsing is what refuses an oversized file quickly.
func readText(r io.Reader) (text []byte, cutShort bool, err error) {
	buffered := bufio.NewReader(r)
	r = buffered
	if magic, _ := buffered.Peek(len(gzipMagic)); string(magic) == gzipMagic {
		if r, err = gzip.NewReader(buffered); err != nil {
			return nil, false, fmt.Errorf("reading the gzip header: %w", err)
		}
	}
	text, err = io.ReadAll(io.LimitReader(r, MaxBytes+1))
	cutShort = errors.Is(err, io.ErrUnexpectedEOF)
	if err != nil && !cutShort {
		return nil, false, err
	}
	if len(text) > MaxBytes {
		return nil, false, ErrTooLarge
	}
	if text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text); err != nil {
		return nil, false, err
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	return bytes.ReplaceAll(text, []byte("\r"), []byte("\n")), cutShort, nil
}

// wholeLines drops a last line that has no line end.
func wholeLines(text []byte) []byte {
	return text[:bytes.LastIndexByte(text, '\n')+1]
}
