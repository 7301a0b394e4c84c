package trace

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
)

// OlderLabel labels a block of a snapshot whose allocation was not recorded.
const OlderLabel = "allocated before the history began"

const maxGPUs = 1024

// address names a block or a stream in a snapshot.
type address int

func (a address) String() string { return fmt.Sprintf("%#x", int(a)) }

// entry is one action of PyTorch's allocator, or a block that was live at the end.
type entry struct {
	action       string
	addr, stream address
	Block
}

// gpuHistory is one GPU's part of a snapshot: the state at the end, and the latest of the
// actions that led there.
type gpuHistory struct {
	entries       []entry
	survivors     []entry
	reservedAtEnd int
}

func readSnapshot(file []byte) ([]*Trace, error) {
	root, err := unpickle(file)
	if err != nil {
		return nil, err
	}
	gpus, err := readHistories(newWalker(len(file)), root)
	if err != nil {
		return nil, fmt.Errorf("the pickle is not a PyTorch memory snapshot: %w", err)
	}
	var traces []*Trace
	for _, gpu := range slices.Sorted(maps.Keys(gpus)) {
		t, err := gpus[gpu].trace(gpu)
		if err != nil {
			return nil, fmt.Errorf("GPU %d: %w", gpu, err)
		}
		if len(t.Events) > 0 {
			traces = append(traces, t)
		}
	}
	if len(traces) == 0 {
		return nil, errors.New("the snapshot has no allocation: call torch.cuda.memory._record_memory_history() before the run")
	}
	return traces, nil
}

func readHistories(w *walker, root any) (map[int]*gpuHistory, error) {
	gpus := map[int]*gpuHistory{}
	history := func(gpu int) *gpuHistory {
		if gpu >= maxGPUs {
			w.fail("GPU %d is beyond the limit of %d GPUs", gpu, maxGPUs)
		}
		if gpus[gpu] == nil {
			gpus[gpu] = &gpuHistory{}
		}
		return gpus[gpu]
	}
	for i, segment := range w.items(w.field(root, "segments"), "segments") {
		if history(w.number(segment, "device")).addSegment(w, segment); w.err != nil {
			return nil, fmt.Errorf("segment %d: %w", i+1, w.err)
		}
	}
	for gpu, entries := range w.items(w.field(root, "device_traces"), "device_traces") {
		for i, object := range w.items(entries, "device_traces") {
			if history(gpu).addEntry(w, object); w.err != nil {
				return nil, fmt.Errorf("GPU %d: entry %d: %w", gpu, i+1, w.err)
			}
		}
	}
	return gpus, w.err
}

func (h *gpuHistory) addSegment(w *walker, segment any) {
	h.reservedAtEnd += w.number(segment, "total_size")
	next, stream := w.number(segment, "address"), w.number(segment, "stream")
	for _, block := range w.items(w.field(segment, "blocks"), "blocks") {
		addr, size := w.numberOr(block, "address", next), w.number(block, "size")
		next = addr + size
		if w.text(block, "state") != "inactive" && w.err == nil {
			h.survivors = append(h.survivors, entry{
				addr: address(addr), stream: address(stream),
				Block: Block{Bytes: w.numberOr(block, "requested_size", size), Label: w.label(block)},
			})
		}
	}
}

func (h *gpuHistory) addEntry(w *walker, object any) {
	e := entry{action: w.text(object, "action")}
	if e.action == "alloc" || e.action == "free_requested" || e.action == "free_completed" {
		e.addr, e.stream = address(w.number(object, "addr")), address(w.number(object, "stream"))
	}
	if e.action == "alloc" {
		e.Label = w.label(object)
	}
	e.Bytes = w.number(object, "size")
	h.entries = append(h.entries, e)
}

// freeAction is the action that ends a block. Memory that other streams still use is not free
// until its free completes, but a history can be told to skip those entries.
func (h *gpuHistory) freeAction() string {
	if slices.ContainsFunc(h.entries, func(e entry) bool { return e.action == "free_completed" }) {
		return "free_completed"
	}
	return "free_requested"
}

// olderBlocks were live when the history began: it frees them first, or never mentions them.
func (h *gpuHistory) olderBlocks(freeAction string) (older []entry) {
	mentioned := map[address]bool{}
	for _, e := range h.entries {
		if e.action == freeAction && !mentioned[e.addr] {
			older = append(older, e)
		}
		if e.action == freeAction || e.action == "alloc" {
			mentioned[e.addr] = true
		}
	}
	for _, e := range h.survivors {
		if !mentioned[e.addr] {
			older = append(older, e)
		}
	}
	slices.SortStableFunc(older, func(a, b entry) int { return cmp.Compare(a.addr, b.addr) })
	return older
}

// growth is what an entry adds to PyTorch's reserved bytes.
func (e entry) growth() int {
	switch e.action {
	case "segment_alloc", "segment_map":
		return e.Bytes
	case "segment_free", "segment_unmap":
		return -e.Bytes
	default:
		return 0
	}
}

func (h *gpuHistory) trace(gpu int) (*Trace, error) {
	reserved := h.reservedAtEnd
	for _, e := range h.entries {
		reserved -= e.growth()
	}
	freeAction := h.freeAction()
	older := h.olderBlocks(freeAction)
	s := &Snapshot{GPU: gpu, Reserved: Series{{Bytes: max(reserved, 0)}}, OlderBlocks: len(older)}
	b := newBuilder[address]()
	b.trace.Snapshot = s
	for _, e := range older {
		if err := b.alloc(e.addr, e.stream, Block{Bytes: e.Bytes, Label: cmp.Or(e.Label, OlderLabel)}, 0); err != nil {
			return nil, err
		}
	}
	for i, e := range h.entries {
		var err error
		switch {
		case e.action == "alloc":
			err = b.alloc(e.addr, e.stream, e.Block, i+1)
		case e.action == freeAction:
			_, err = b.free(e.addr, e.stream, i+1)
		case e.action == "oom":
			b.trace.FailedRequests++
		case e.growth() != 0:
			reserved += e.growth()
			s.Reserved = append(s.Reserved, Step{Event: len(b.trace.Events), Bytes: max(reserved, 0)})
		}
		if err != nil {
			return nil, fmt.Errorf("entry %d: %w", i+1, err)
		}
	}
	return b.finish(), nil
}
