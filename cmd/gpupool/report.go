package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"text/tabwriter"

	"github.com/gpupool/gpupool/core"
)

// replayReport is the outcome of one trace. Scripts rely on its JSON keys.
type replayReport struct {
	Trace             string  `json:"trace"`
	Device            string  `json:"device"`
	Events            int     `json:"events"`
	Streams           int     `json:"streams"`
	CutShort          bool    `json:"cut_short"`
	FailedRequests    int     `json:"failed_requests"`
	LimitBytes        int     `json:"limit_bytes"`
	Fits              bool    `json:"fits"`
	PeakLiveBytes     int     `json:"peak_live_bytes"`
	PeakReservedBytes int     `json:"peak_reserved_bytes"`
	Ratio             float64 `json:"reserved_over_live"`
	PageMoves         int     `json:"page_moves"`
	MarksChecked      int     `json:"marks_checked"`
	Seconds           float64 `json:"seconds"`
	Error             string  `json:"error,omitempty"`

	Original *originalReport `json:"pytorch,omitempty"`
	name     string
}

// originalReport is what a snapshot says of PyTorch's own allocator.
type originalReport struct {
	GPU               int `json:"gpu"`
	PeakReservedBytes int `json:"peak_reserved_bytes"`
}

// overLive is 0 if nothing was ever live.
func (r replayReport) overLive(bytes int) float64 {
	if r.PeakLiveBytes == 0 {
		return 0
	}
	return float64(bytes) / float64(r.PeakLiveBytes)
}

// meanRatio is the geometric mean of the ratios. It is 0 if a trace has none.
func meanRatio(reports []replayReport) float64 {
	var logs float64
	for _, r := range reports {
		logs += math.Log(r.Ratio)
	}
	return math.Exp(logs / float64(len(reports)))
}

// printJSON prints an object a line.
func printJSON[T any](w io.Writer, reports []T) error {
	encoder := json.NewEncoder(w)
	for _, report := range reports {
		if err := encoder.Encode(report); err != nil {
			return err
		}
	}
	return nil
}

func newTable(w io.Writer) *tabwriter.Writer {
	return tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
}

func (cmd *replayCommand) printTable(w io.Writer, device core.DeviceInfo, reports []replayReport) error {
	table := newTable(w)
	anyOriginal := slices.ContainsFunc(reports, func(r replayReport) bool { return r.Original != nil })
	row := func(cells, marks, limit, original string) {
		if cmd.Verify {
			cells += "\t" + marks
		}
		if cmd.Fit {
			cells += "\t" + limit
		}
		if anyOriginal {
			cells += "\t" + original
		}
		fmt.Fprintln(table, cells)
	}
	fmt.Fprintf(table, "Replayed on %s (%s)\n", device.Device, device.Name)
	row("trace\tevents\tpeak live\tpeak reserved\treserved/live\tpage moves", "marks checked", "smallest limit", "PyTorch reserved")
	for _, r := range reports {
		known, original := fmt.Sprintf("%s\t%d\t%s\t", r.name, r.Events, size(r.PeakLiveBytes)), "-"
		if o := r.Original; o != nil {
			original = fmt.Sprintf("%s (%.3f)", size(o.PeakReservedBytes), r.overLive(o.PeakReservedBytes))
		}
		if !r.Fits {
			row(known+"does not fit\t-\t-", "-", "-", original)
			continue
		}
		row(known+fmt.Sprintf("%s\t%.3f\t%d", size(r.PeakReservedBytes), r.Ratio, r.PageMoves),
			strconv.Itoa(r.MarksChecked), size(r.LimitBytes).String(), original)
	}
	if mean := meanRatio(reports); len(reports) > 1 && mean > 0 {
		fmt.Fprintf(table, "geometric mean\t\t\t\t%.3f\n", mean)
	}
	return table.Flush()
}
