package trace

import (
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
)

// ReadFile is [Read] for a named file. Its errors name the file.
func ReadFile(path string) (*Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > MaxBytes {
		return nil, fmt.Errorf("%s: %w", path, ErrTooLarge)
	}
	t, err := Read(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

// Read parses a trace or an RMM log, plain or gzipped, in time and memory linear in its size.
// An error gives the line and the cause.
func Read(r io.Reader) (*Trace, error) {
	text, cutShort, err := readText(r)
	if err != nil {
		return nil, err
	}
	h, body, err := readHeader(text)
	if err != nil {
		return nil, err
	}
	if whole := wholeLines(body); cutShort || (h.versioned && len(whole) < len(body)) {
		body, cutShort = whole, true
	}
	p := parser{
		header:  h,
		trace:   Trace{CutShort: cutShort},
		live:    map[string]Event{},
		streams: map[string]int32{},
	}
	if err := p.parse(h.rows(body)); err != nil {
		return nil, err
	}
	if len(p.trace.Events) == 0 {
		return nil, lineError(h.line, errors.New("no event follows the header"))
	}
	t := p.trace
	t.Streams = len(p.streams)
	return &t, nil
}

func lineError[N int | int32](line N, cause error) error {
	return fmt.Errorf("line %d: %w", line, cause)
}

// parser builds a Trace row by row.
type parser struct {
	header    header
	trace     Trace
	live      map[string]Event // allocations by id; an id may come back once freed, as addresses do
	liveBytes int
	streams   map[string]int32
}

func (p *parser) parse(table *csv.Reader) error {
	for {
		record, err := table.Read()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if syntax, ok := errors.AsType[*csv.ParseError](err); ok {
			return lineError(p.header.line+syntax.StartLine, syntax.Err)
		}
		if err != nil {
			return err
		}
		if blank(record) {
			continue
		}
		line, _ := table.FieldPos(0)
		line += p.header.line
		if err := p.add(record, line); err != nil {
			return lineError(line, err)
		}
	}
}

func (p *parser) add(record []string, line int) error {
	r, err := p.header.pick(record)
	if err != nil || (p.header.ignores != nil && p.header.ignores(r)) {
		return err
	}
	for _, column := range [...]int{idColumn, streamColumn} {
		if r[column] == "" {
			return fmt.Errorf("the column %q is empty", p.header.columns[column])
		}
	}
	event := Event{Line: int32(line)}
	if event.Stream, err = p.stream(r[streamColumn]); err != nil {
		return err
	}
	switch op := r[opColumn]; {
	case strings.EqualFold(op, p.header.alloc):
		return p.alloc(event, r)
	case strings.EqualFold(op, p.header.free):
		return p.free(event, r)
	default:
		return fmt.Errorf("the operation %.40q is neither %q nor %q", op, p.header.alloc, p.header.free)
	}
}

func (p *parser) alloc(event Event, r row) error {
	bytes, err := parseBytes(r[bytesColumn])
	if err != nil {
		return err
	}
	if first, live := p.live[r[idColumn]]; live {
		return fmt.Errorf("id %.40q was allocated on line %d and is still live", r[idColumn], first.Line)
	}
	if bytes > math.MaxInt-p.liveBytes {
		return fmt.Errorf("%d more bytes overflow the sum of live bytes", bytes)
	}
	p.liveBytes += bytes
	p.trace.PeakLiveBytes = max(p.trace.PeakLiveBytes, p.liveBytes)

	event.Op, event.Block = Alloc, int32(len(p.trace.Blocks))
	p.live[r[idColumn]] = event
	p.trace.Blocks = append(p.trace.Blocks, Block{Bytes: bytes, Label: r[labelColumn]})
	p.trace.Events = append(p.trace.Events, event)
	return nil
}

func (p *parser) free(event Event, r row) error {
	alloc, live := p.live[r[idColumn]]
	if !live {
		return fmt.Errorf("id %.40q is freed, but was never allocated or is already free", r[idColumn])
	}
	allocated := p.trace.Blocks[alloc.Block].Bytes
	if r[bytesColumn] != "" {
		freed, err := parseBytes(r[bytesColumn])
		if err != nil {
			return err
		}
		if freed != allocated {
			return fmt.Errorf("id %.40q is freed with %d bytes, but line %d allocated %d",
				r[idColumn], freed, alloc.Line, allocated)
		}
	}
	p.liveBytes -= allocated
	delete(p.live, r[idColumn])

	event.Op, event.Block = Free, alloc.Block
	p.trace.Events = append(p.trace.Events, event)
	return nil
}

func (p *parser) stream(name string) (int32, error) {
	index, known := p.streams[name]
	if !known {
		if len(p.streams) == MaxStreams {
			return 0, fmt.Errorf("stream %.40q is one more than the limit of %d streams", name, MaxStreams)
		}
		index = int32(len(p.streams))
		p.streams[name] = index
	}
	return index, nil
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
