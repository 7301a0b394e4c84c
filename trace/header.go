package trace

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// The columns that carry meaning. All but the label are required.
const (
	opColumn = iota
	idColumn
	bytesColumn
	streamColumn
	labelColumn
	columnCount
)

// row holds one value for each of the columns above.
type row [columnCount]string

// format is one program's words for the columns and operations, in lower case.
type format struct {
	columns     row
	alloc, free string
	failure     string // empty if the format has no word for it
	// ignores tells the rows that stand for no block. It may be nil.
	ignores func(row) bool
}

var formats = []format{
	{columns: row{"op", "id", "bytes", "stream", "label"}, alloc: "alloc", free: "free"},
	// RMM's logging adaptor. Its empty allocations have the null pointer.
	{
		columns: row{"action", "pointer", "size", "stream", "label"}, alloc: "allocate", free: "free", failure: "allocate failure",
		ignores: func(r row) bool { return slices.Contains([]string{"(nil)", "0x0", "0"}, r[idColumn]) },
	},
}

const (
	separators = ",;\t|"
	// A header is sought only this far, so that a file of another kind is refused at once.
	maxHeaderLine  = 50
	maxHeaderBytes = 64 << 10
)

var (
	versionLine = regexp.MustCompile(`(?i)^"?#\s*gpupool trace\s+([^\s",;|]+)`)
	errNoHeader = errors.New(`found no header: a trace begins with the line "op,id,bytes,stream"`)
	errShortRow = errors.New("the row ends before")
)

// header says how to read the rows below it.
type header struct {
	format
	separator rune
	positions [columnCount]int // -1 for an absent column
	width     int
	line      int
	// versioned files come from a recorder, which ends every line.
	versioned bool
	// recorded files promise to close with the end mark.
	recorded bool
}

// readHeader finds the header, below any titles and comments, and returns the text after it.
func readHeader(text []byte) (h header, body []byte, err error) {
	versioned, recorded := false, false
	for number := 1; number <= maxHeaderLine && len(text) > 0; number++ {
		var line []byte
		line, text, _ = bytes.Cut(text, []byte("\n"))
		if len(line) > maxHeaderBytes {
			break
		}
		if match := versionLine.FindSubmatch(line); match != nil {
			if version, _ := strconv.Atoi(string(match[1])); version < 1 || version > Version {
				return h, nil, lineError(number,
					fmt.Errorf("the trace has version %.40q, and this gpupool reads up to %d", match[1], Version))
			}
			versioned, recorded = true, bytes.Contains(bytes.ToLower(line), []byte("(recorded)"))
		}
		h, found, err := parseHeader(line)
		if err != nil {
			return h, nil, lineError(number, err)
		}
		if found {
			h.line, h.versioned, h.recorded = number, versioned, recorded
			return h, text, nil
		}
	}
	return h, nil, errNoHeader
}

// parseHeader takes a line that names at least two columns for the header.
func parseHeader(line []byte) (h header, found bool, err error) {
	if bytes.HasPrefix(line, []byte("# ")) {
		return h, false, nil
	}
	for _, separator := range separators {
		names, err := newTable(bytes.ToLower(line), separator).Read()
		if err != nil {
			continue
		}
		for i := range names {
			names[i] = strings.TrimSpace(names[i])
		}
		for _, f := range formats {
			if countAmong(names, f.columns[:]) >= 2 {
				h = header{format: f, separator: separator, width: len(names)}
				return h, true, h.locate(names)
			}
			if len(names) >= labelColumn && countAmong(names, []string{f.alloc, f.free}) > 0 {
				return h, false, errNoHeader // skipping this line as a title would lose an event
			}
		}
	}
	return h, false, nil
}

func countAmong(names, wanted []string) (count int) {
	for _, name := range wanted {
		if slices.Contains(names, name) {
			count++
		}
	}
	return count
}

func (h *header) locate(names []string) error {
	for column, name := range h.columns {
		position := slices.Index(names, name)
		if position < 0 && column != labelColumn {
			return fmt.Errorf("the header has no column %q", name)
		}
		if slices.Contains(names[position+1:], name) {
			return fmt.Errorf("the header has the column %q twice", name)
		}
		h.positions[column] = position
	}
	return nil
}

// rows reads the text below the header.
func (h *header) rows(body []byte) *csv.Reader {
	table := newTable(body, h.separator)
	if h.positions[opColumn] == 0 { // any other column's value might begin with #
		table.Comment = '#'
	}
	return table
}

// pick takes the columns that carry meaning out of a record.
func (h *header) pick(record []string) (r row, err error) {
	if len(record) > h.width && !blank(record[h.width:]) {
		return r, fmt.Errorf("the row has %d values, and the header only %d", len(record), h.width)
	}
	if last := len(record) - 1; last > 0 && record[last] == "" && last == h.positions[streamColumn] {
		record = record[:last] // so that a row cut just after a separator counts as short
	}
	for column, position := range h.positions {
		switch {
		case position >= 0 && position < len(record):
			r[column] = strings.TrimSpace(record[position])
		case column != labelColumn:
			return r, fmt.Errorf("%w the column %q", errShortRow, h.columns[column])
		}
	}
	return r, nil
}

func blank(record []string) bool {
	return !slices.ContainsFunc(record, func(value string) bool { return strings.TrimSpace(value) != "" })
}

func newTable(text []byte, separator rune) *csv.Reader {
	table := csv.NewReader(bytes.NewReader(text))
	table.Comma = separator
	table.FieldsPerRecord = -1
	table.ReuseRecord = true
	table.TrimLeadingSpace = separator != '\t' // which would swallow empty values
	return table
}
