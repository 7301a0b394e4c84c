package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/trace"
)

var errDoesNotFit = errors.New("does not fit")

type replayCommand struct {
	Traces   []string `arg:"" name:"trace" help:"Traces, RMM logs or PyTorch memory snapshots; plain or gzipped."`
	Device   string   `default:"auto" help:"auto, host, cuda or cuda:N."`
	Limit    size     `xor:"limit" placeholder:"SIZE" help:"The most that the pool may reserve, such as 8GiB."`
	Fit      bool     `xor:"limit" help:"Find the smallest limit under which each trace completes."`
	Verify   bool     `help:"Write marks into every block, and check them before it is freed."`
	RunAhead bool     `help:"Do not wait for the old stream at each change of stream."`
	JSON     bool     `help:"Print one JSON object for each trace."`
}

// Run goes on past a trace that does not fit, and stops at any other failure.
func (cmd *replayCommand) Run(c console) error {
	device, err := describe(cmd.Device)
	if err != nil {
		return err
	}
	var reports []replayReport
	var misfits []error
	for _, path := range cmd.Traces {
		inputs, err := load(path, c)
		if err != nil {
			return err
		}
		for _, in := range inputs {
			report, err := cmd.replay(in, device, c)
			if errors.Is(err, errDoesNotFit) {
				misfits = append(misfits, err)
			} else if err != nil {
				return err
			}
			reports = append(reports, report)
		}
	}
	if cmd.JSON {
		err = printJSON(c.out, reports)
	} else {
		err = cmd.printTable(c.out, device, reports)
	}
	return cmp.Or(err, errors.Join(misfits...))
}

func (cmd *replayCommand) replay(in input, device core.DeviceInfo, c console) (_ replayReport, err error) {
	t, path := in.Trace, in.path
	report := replayReport{
		Trace: path, Device: device.Device, Events: len(t.Events), Streams: t.Streams, CutShort: t.CutShort,
		LimitBytes: int(cmd.Limit), PeakLiveBytes: t.PeakLiveBytes, FailedRequests: t.FailedRequests, name: in.name,
	}
	if s := t.Snapshot; s != nil {
		report.Original = &originalReport{GPU: s.GPU, PeakReservedBytes: s.Reserved.Peak()}
	}
	meter := newProgress(c.remarks, in.name, len(t.Events))
	defer meter.erase()
	options := trace.Options{Verify: cmd.Verify, RunAhead: cmd.RunAhead, Progress: meter.show}

	var result trace.Result
	start := time.Now()
	if cmd.Fit {
		report.LimitBytes, result, err = trace.Fit(device, t, options)
	} else {
		result, err = trace.ReplayOn(device.Device, report.LimitBytes, t, options)
	}
	report.Seconds = time.Since(start).Seconds()
	switch {
	case errors.Is(err, core.ErrOutOfMemory):
		report.Error = err.Error()
		return report, fmt.Errorf("%s %w: %w", path, errDoesNotFit, err)
	case err != nil:
		return report, fmt.Errorf("%s: %w", path, err)
	}
	report.Fits = true
	report.PeakReservedBytes, report.PageMoves, report.MarksChecked = result.PeakReservedBytes, result.PageMoves, result.Marks
	report.Ratio = report.overLive(result.PeakReservedBytes)
	return report, nil
}
