package cuda

import (
	_ "embed"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

// Compile runs the C compiler with cuda.h in reach, or skips the test.
func Compile(t *testing.T, source string, args ...string) {
	t.Helper()
	include := os.Getenv("GPUPOOL_CUDA_INCLUDE")
	if include == "" {
		t.Skip("this test needs GPUPOOL_CUDA_INCLUDE to name the folder that holds cuda.h")
	}
	cc := exec.CommandContext(t.Context(), "cc", append([]string{"-Wall", "-Werror", "-I", include, "-xc", "-"}, args...)...)
	cc.Stdin = strings.NewReader(source)
	output, err := cc.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

func TestABIMatchesTheHeader(t *testing.T) {
	lines := []string{"#include <stddef.h>", "#include <cuda.h>"}
	assert := func(expression string, value any) {
		lines = append(lines, fmt.Sprintf(`_Static_assert(%s == %v, "%[1]s");`, expression, value))
	}
	for _, p := range procs {
		if p == cuStreamGetCaptureInfoV2 { // which newer headers declare only for the driver's own use
			continue
		}
		// A name that the header redefines is an older version, with another signature.
		lines = append(lines, "#ifdef "+p.symbol, "#error "+p.symbol+" is superseded", "#endif")
		assert("sizeof(&"+p.symbol+")", unsafe.Sizeof(p.addr))
	}
	for expression, value := range map[string]uintptr{
		"sizeof(CUresult)":                        unsafe.Sizeof(success),
		"sizeof(CUjit_option)":                    unsafe.Sizeof(int32(0)),
		"sizeof(CUmemLocation)":                   unsafe.Sizeof(location{}),
		"offsetof(CUmemLocation, id)":             unsafe.Offsetof(location{}.id),
		"sizeof(CUmemAllocationProp)":             unsafe.Sizeof(allocationProp{}),
		"offsetof(CUmemAllocationProp, type)":     unsafe.Offsetof(allocationProp{}.kind),
		"offsetof(CUmemAllocationProp, location)": unsafe.Offsetof(allocationProp{}.location),
		"sizeof(CUmemAccessDesc)":                 unsafe.Sizeof(accessDesc{}),
		"offsetof(CUmemAccessDesc, flags)":        unsafe.Offsetof(accessDesc{}.flags),
	} {
		assert(expression, value)
	}
	constants := regexp.MustCompile(`= (\d+)(?: +// (\w+))?\n`).FindAllStringSubmatch(abiSource, -1)
	require.Greater(t, len(constants), 40)
	for _, constant := range constants[1:] { // The first is the need called nothing.
		assert(constant[2], constant[1])
	}
	Compile(t, strings.Join(lines, "\n"), "-fsyntax-only")
}

//go:embed abi.go
var abiSource string
