package main

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/gpupool/gpupool/trace"
)

// input is one trace of a file.
type input struct {
	*trace.Trace
	path string
	// name is the file's stem, with the GPU if the file has several.
	name string
}

func stem(path string) string {
	name := strings.TrimSuffix(filepath.Base(path), ".gz")
	return strings.TrimSuffix(name, filepath.Ext(name))
}

// load reads a file, and remarks on what its traces leave out.
func load(path string, c console) ([]input, error) {
	traces, err := trace.ReadFile(path)
	if err != nil {
		return nil, err
	}
	inputs := make([]input, len(traces))
	for i, t := range traces {
		in := input{Trace: t, path: path, name: stem(path)}
		if len(traces) > 1 {
			in.name += fmt.Sprintf(" (GPU %d)", t.Snapshot.GPU)
		}
		if t.CutShort {
			c.remark("%s is cut short; replaying up to %s", path, t.Place(t.Events[len(t.Events)-1]))
		}
		if s := t.Snapshot; s != nil && s.OlderBlocks == len(t.Events) {
			c.remark("%s has no history for GPU %d, only the blocks live at its end; "+
				"call torch.cuda.memory._record_memory_history() before the run", path, s.GPU)
		}
		if t.FailedRequests > 0 {
			c.remark("%s: the program ran out of memory; failed requests, which are left out: %d", in.name, t.FailedRequests)
		}
		inputs[i] = in
	}
	return inputs, nil
}
