package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/gpupool/gpupool/trace"
	"github.com/gpupool/gpupool/view"
)

type viewCommand struct {
	Trace  string `arg:"" help:"A trace, an RMM log or a PyTorch memory snapshot; plain or gzipped."`
	Output string `short:"o" placeholder:"FILE" help:"Where to write the page; - is standard output. The default is the trace's name with .html, in the current directory."`
	GPU    *int   `placeholder:"N" help:"Which GPU of a snapshot to show. The default is the one with the highest peak."`
}

func (cmd *viewCommand) Run(c console) error {
	output := cmp.Or(cmd.Output, stem(cmd.Trace)+".html")
	if sameFile(output, cmd.Trace) {
		return fmt.Errorf("the page would overwrite the trace %s: name another file with -o", cmd.Trace)
	}
	in, err := cmd.choose(c)
	if err != nil {
		return err
	}
	meter := newProgress(c.remarks, in.name, len(in.Events))
	layout, err := trace.Survey(in.Trace, meter.show)
	meter.erase()
	if err != nil {
		return fmt.Errorf("%s: %w", in.path, err)
	}
	var page bytes.Buffer
	if err := view.Write(&page, in.name, in.Trace, layout); err != nil {
		return err
	}
	if output == "-" {
		_, err = page.WriteTo(c.out)
		return err
	}
	if err := os.WriteFile(output, page.Bytes(), 0o666); err != nil {
		return err
	}
	_, err = fmt.Fprintf(c.out, "Wrote %s (%s). Open it in a browser.\n", output, size(page.Len()))
	return err
}

func (cmd *viewCommand) choose(c console) (input, error) {
	inputs, err := load(cmd.Trace, c)
	if err != nil {
		return input{}, err
	}
	var gpus []int
	for _, in := range inputs {
		if in.Snapshot != nil {
			gpus = append(gpus, in.Snapshot.GPU)
		}
	}
	switch {
	case cmd.GPU == nil:
		fullest := slices.MaxFunc(inputs, func(a, b input) int { return cmp.Compare(a.PeakLiveBytes, b.PeakLiveBytes) })
		if len(inputs) > 1 {
			c.remark("showing GPU %d of %v; --gpu picks another", fullest.Snapshot.GPU, gpus)
		}
		return fullest, nil
	case gpus == nil:
		return input{}, fmt.Errorf("--gpu is for PyTorch snapshots, and %s is none", cmd.Trace)
	case !slices.Contains(gpus, *cmd.GPU):
		return input{}, fmt.Errorf("%s has nothing on GPU %d, only on %v", cmd.Trace, *cmd.GPU, gpus)
	default:
		return inputs[slices.Index(gpus, *cmd.GPU)], nil
	}
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}
