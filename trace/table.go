package trace

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
)

// recordingStart is how the pool begins a recording.
const recordingStart = "# gpupool trace 1 (recorded)\nop,id,bytes,stream,label\n"

var (
	// endMark is a whole recording's last line, also after a spreadsheet has padded or quoted it.
	endMark    = regexp.MustCompile(`(?i)^[\s,;|"]*#\s*end$`)
	errCutBare = errors.New("the file is cut short before its first event")
)

// readTable parses a trace or an RMM log.
func readTable(file []byte, cutShort bool) (*Trace, error) {
	text, err := decodeText(file)
	if err != nil {
		return nil, err
	}
	if len(text) > 0 && strings.HasPrefix(recordingStart, string(text[:min(len(text), len(recordingStart)+1)])) {
		return nil, errCutBare
	}
	h, body, err := readHeader(text)
	if err != nil {
		return nil, err
	}
	body, ended := cutEndMark(body)
	whole := wholeLines(body)
	if !ended && (cutShort || h.recorded || (h.versioned && len(whole) < len(body))) {
		body, cutShort = whole, true
	}
	p := parser{header: h, builder: newBuilder[string]()}
	p.trace.CutShort = cutShort
	switch err := p.parse(body); {
	case err != nil:
		return nil, err
	case len(p.trace.Events) > 0:
		return p.finish(), nil
	case p.trace.CutShort:
		return nil, errCutBare
	default:
		return nil, lineError(h.line, errors.New("no event follows the header"))
	}
}

func cutEndMark(body []byte) (rows []byte, found bool) {
	filled := bytes.TrimRight(body, "\n \""+separators)
	if rows = wholeLines(filled); endMark.Match(filled[len(rows):]) {
		return rows, true
	}
	return body, false
}

// wholeLines drops a last line that has no line end.
func wholeLines(text []byte) []byte {
	return text[:bytes.LastIndexByte(text, '\n')+1]
}

func lineError(line int, cause error) error {
	return fmt.Errorf("line %d: %w", line, cause)
}

// parser builds a Trace row by row.
type parser struct {
	*builder[string]
	header header
}

func (p *parser) parse(body []byte) error {
	table := p.header.rows(body)
	for {
		err := p.parseRow(table)
		switch {
		case err == nil:
			continue
		case errors.Is(err, io.EOF):
			return nil
		case table.InputOffset() < int64(len(body)):
			return err
		}
		// A label may span lines, so a cut can leave its quote open. And a writer that promises
		// nothing, as RMM's, shows a cut only by a last row that lacks both values and a line end.
		inLabel := p.trace.CutShort && errors.Is(err, csv.ErrQuote)
		inRow := errors.Is(err, errShortRow) && !bytes.HasSuffix(body, []byte("\n"))
		if !inLabel && !inRow {
			return err
		}
		p.trace.CutShort = true
		return nil
	}
}

func (p *parser) parseRow(table *csv.Reader) error {
	record, err := table.Read()
	if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
		return lineError(p.header.line+syntax.StartLine, syntax.Err)
	}
	if err != nil || blank(record) {
		return err
	}
	line, _ := table.FieldPos(0)
	line += p.header.line
	if err := p.addRecord(record, line); err != nil {
		return lineError(line, err)
	}
	return nil
}

func (p *parser) addRecord(record []string, line int) error {
	r, err := p.header.pick(record)
	switch {
	case err != nil:
		return err
	case p.header.failure != "" && strings.EqualFold(r[opColumn], p.header.failure):
		p.trace.FailedRequests++
		return nil
	case p.header.ignores != nil && p.header.ignores(r):
		return nil
	}
	for _, column := range [...]int{idColumn, streamColumn} {
		if r[column] == "" {
			return fmt.Errorf("the column %q is empty", p.header.columns[column])
		}
	}
	switch op := r[opColumn]; {
	case strings.EqualFold(op, p.header.alloc):
		return p.allocRow(r, line)
	case strings.EqualFold(op, p.header.free):
		return p.freeRow(r, line)
	default:
		return fmt.Errorf("the operation %.40q is neither %q nor %q", op, p.header.alloc, p.header.free)
	}
}

func (p *parser) allocRow(r row, line int) error {
	bytes, err := parseBytes(r[bytesColumn])
	if err != nil {
		return err
	}
	return p.alloc(r[idColumn], r[streamColumn], Block{Bytes: bytes, Label: r[labelColumn]}, line)
}

func (p *parser) freeRow(r row, line int) error {
	alloc, err := p.free(r[idColumn], r[streamColumn], line)
	if err != nil || r[bytesColumn] == "" {
		return err
	}
	freed, err := parseBytes(r[bytesColumn])
	if allocated := p.trace.Blocks[alloc.Block].Bytes; err == nil && freed != allocated {
		return fmt.Errorf("id %.40q is freed with %d bytes, but line %d allocated %d", r[idColumn], freed, alloc.Line, allocated)
	}
	return err
}

// parseBytes takes digits only: 1.024 and 1,024 depend on the locale, and 1.5E+9 has lost digits.
// The exception is 1024.0, which data frames write in a column that has gaps.
func parseBytes(value string) (int, error) {
	bytes, err := strconv.Atoi(strings.TrimSuffix(value, ".0"))
	switch {
	case bytes < 0:
		return 0, fmt.Errorf("the size %.40q is negative", value)
	case errors.Is(err, strconv.ErrRange):
		return 0, fmt.Errorf("the size %.40q is too large", value)
	case err != nil:
		return 0, fmt.Errorf("the size %.40q is not a number of bytes in plain digits, such as 1048576", value)
	}
	return bytes, nil
}
