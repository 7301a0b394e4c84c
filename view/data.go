package view

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"maps"
	"slices"

	"github.com/gpupool/gpupool/trace"
)

// data is what page.js draws. Times are indexes of events.
type data struct {
	Events    int      `json:"events"`
	CutShort  bool     `json:"cutShort"`
	PageBytes int      `json:"pageBytes"`
	PageMoves int      `json:"pageMoves"`
	Slots     int      `json:"slots"`
	Holders   []holder `json:"holders"`
	// Tables is gzip over the tables of blocks, mappings, reserved bytes and PyTorch's reserved
	// bytes. Each is a count of rows and then its columns, all as varints.
	Tables []byte `json:"tables"`
}

// holder is the blocks that share a label or, if they have none, a size.
type holder struct {
	Label string `json:"label,omitempty"`
	Bytes int    `json:"bytes,omitempty"`
}

// slots numbers the addresses that were ever mapped, in steps of the smallest page, so that the map leaves out the others.
type slots struct {
	pageBytes uint64
	index     map[uint64]int
}

func newSlots(layout *trace.Layout) slots {
	s := slots{pageBytes: uint64(layout.PageBytes), index: map[uint64]int{}}
	for _, m := range layout.Mappings {
		for at := uint64(0); at < m.Bytes; at += s.pageBytes {
			s.index[m.Address+at] = 0
		}
	}
	for i, addr := range slices.Sorted(maps.Keys(s.index)) {
		s.index[addr] = i
	}
	return s
}

// offset is an address's place on the map.
func (s slots) offset(addr uint64) int {
	if addr == 0 {
		return 0
	}
	within := addr % s.pageBytes
	return s.index[addr-within]*int(s.pageBytes) + int(within)
}

func newData(t *trace.Trace, layout *trace.Layout) (data, error) {
	slots := newSlots(layout)
	d := data{
		Events: len(t.Events), CutShort: t.CutShort,
		PageBytes: layout.PageBytes, PageMoves: layout.PageMoves, Slots: len(slots.index),
	}
	var original trace.Series
	if t.Snapshot != nil {
		original = t.Snapshot.Reserved
	}
	lives := d.follow(t)
	packed := appendTable(nil, lives,
		func(l life) int { return l.sinceLast },
		func(l life) int { return l.to - l.from },
		func(l life) int { return t.Blocks[l.block].Bytes },
		func(l life) int { return slots.offset(layout.Addresses[l.block]) },
		func(l life) int { return l.holder },
		func(l life) int { return int(l.stream) })
	packed = appendTable(packed, layout.Mappings,
		func(m trace.Mapping) int { return m.From },
		func(m trace.Mapping) int { return m.To },
		func(m trace.Mapping) int { return slots.index[m.Address] },
		func(m trace.Mapping) int { return int(m.Bytes / slots.pageBytes) })
	for _, series := range []trace.Series{layout.Reserved, original} {
		packed = appendTable(packed, series,
			func(s trace.Step) int { return s.Event },
			func(s trace.Step) int { return s.Bytes })
	}
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, err := w.Write(packed)
	err = errors.Join(err, w.Close())
	d.Tables = out.Bytes()
	return d, err
}

// life is a block from its allocation until its free, or the end of the trace.
type life struct {
	block, stream int32
	from, to      int
	sinceLast     int // from the allocation before, which packs better than from itself
	holder        int
}

// follow returns the life of each block, and lists their holders.
func (d *data) follow(t *trace.Trace) []life {
	lives := make([]life, len(t.Blocks))
	holders := map[holder]int{}
	last := 0
	for i, event := range t.Events {
		if event.Op == trace.Free {
			lives[event.Block].to = i
			continue
		}
		h := holder{Label: t.Blocks[event.Block].Label}
		if h.Label == "" {
			h.Bytes = t.Blocks[event.Block].Bytes
		}
		if _, known := holders[h]; !known {
			holders[h] = len(d.Holders)
			d.Holders = append(d.Holders, h)
		}
		lives[event.Block] = life{
			block: event.Block, stream: event.Stream, from: i, to: len(t.Events), sinceLast: i - last, holder: holders[h],
		}
		last = i
	}
	return lives
}

func appendTable[Row any](packed []byte, rows []Row, columns ...func(Row) int) []byte {
	packed = binary.AppendUvarint(packed, uint64(len(rows)))
	for _, column := range columns {
		for _, row := range rows {
			packed = binary.AppendUvarint(packed, uint64(column(row)))
		}
	}
	return packed
}
