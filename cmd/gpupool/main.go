// Gpupool describes this machine's devices and replays allocation traces on them.
package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/alecthomas/kong"

	"github.com/gpupool/gpupool/core"
	"github.com/gpupool/gpupool/trace"
)

const (
	exitDoesNotFit = 1
	exitFailed     = 2
	exitCorrupt    = 3
)

type commandLine struct {
	Info   infoCommand   `cmd:"" help:"List the devices that a pool can open."`
	Replay replayCommand `cmd:"" help:"Replay allocation traces, and report the memory that they needed."`
}

// console is where a command writes its results and its remarks.
type console struct {
	out, remarks io.Writer
}

func main() {
	os.Exit(run(os.Args[1:], console{out: os.Stdout, remarks: os.Stderr}))
}

func run(args []string, c console) (exitStatus int) {
	if len(args) == 0 {
		args = []string{"--help"}
	}
	parser := kong.Must(&commandLine{},
		kong.Name("gpupool"),
		kong.Description("gpupool owns GPU memory and the order in which streams may touch it."),
		kong.Writers(c.out, c.remarks),
	)
	command, err := parser.Parse(args)
	if err != nil {
		fmt.Fprintf(c.remarks, "gpupool: %v (see gpupool --help)\n", err)
		return exitFailed
	}
	if err = command.Run(c); err == nil {
		return 0
	}
	fmt.Fprintln(c.remarks, "gpupool:", err)
	switch {
	case errors.Is(err, trace.ErrCorrupt):
		return exitCorrupt
	case errors.Is(err, errDoesNotFit):
		return exitDoesNotFit
	default:
		return exitFailed
	}
}

// describe resolves a name such as "auto" to a device.
func describe(device string) (core.DeviceInfo, error) {
	pool, err := core.Open(device, core.PoolOptions{})
	if err != nil {
		return core.DeviceInfo{}, err
	}
	info, err := pool.Info()
	return info, errors.Join(err, pool.Close())
}
