// Gpupool describes this machine's devices, replays allocation traces on them, and draws traces.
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
	View   viewCommand   `cmd:"" help:"Draw a trace as one HTML page. It needs no GPU."`
}

// console is where a command writes its results and its remarks.
type console struct {
	out, remarks io.Writer
}

func (c console) remark(format string, args ...any) {
	fmt.Fprintf(c.remarks, "gpupool: "+format+"\n", args...)
}

func main() {
	os.Exit(run(os.Args[1:], console{out: os.Stdout, remarks: os.Stderr}))
}

func run(args []string, c console) (exitStatus int) {
	// Left over from the recording, it would make the first pool overwrite the trace.
	_ = os.Unsetenv("GPUPOOL_TRACE")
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
		c.remark("%v (see gpupool --help)", err)
		return exitFailed
	}
	if err = command.Run(c); err == nil {
		return 0
	}
	c.remark("%v", err)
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
