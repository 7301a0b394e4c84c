package main

import (
	"fmt"

	"github.com/gpupool/gpupool/core"
)

type infoCommand struct {
	JSON bool `help:"Print one JSON object for each device."`
}

type deviceReport struct {
	Device     string `json:"device"`
	Name       string `json:"name"`
	TotalBytes int    `json:"total_bytes"`
	FreeBytes  int    `json:"free_bytes"`
	PageBytes  int    `json:"page_bytes"`
	Auto       bool   `json:"auto"`
}

func (cmd *infoCommand) Run(c console) error {
	auto, err := describe("auto")
	if err != nil {
		return err
	}
	devices, err := core.Devices()
	if err != nil {
		return err
	}
	if cmd.JSON {
		reports := make([]deviceReport, len(devices))
		for i, d := range devices {
			reports[i] = deviceReport{d.Device, d.Name, d.TotalBytes, d.FreeBytes, d.PageBytes, d.Device == auto.Device}
		}
		return printJSON(c.out, reports)
	}
	table := newTable(c.out)
	fmt.Fprintln(table, "device\tname\ttotal\tfree\tpage")
	for _, d := range devices {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", d.Device, d.Name, size(d.TotalBytes), size(d.FreeBytes), size(d.PageBytes))
	}
	fmt.Fprintf(table, "\n\"auto\" opens %s.\n", auto.Device)
	return table.Flush()
}
