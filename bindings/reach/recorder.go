package main

import (
	"cmp"
	_ "embed"
	"fmt"

	"github.com/gpupool/gpupool/bindings/internal/cgen"
	"github.com/gpupool/gpupool/gen/model"
)

//go:embed recorder.c.txt
var preamble string

func printRecorder(calls []*model.Func) {
	fmt.Print(preamble)
	for _, call := range calls {
		result, pass := "void", ""
		if call.Fallible {
			result, pass = "gpupool_status", "return "
		}
		parameters := cgen.List(call, func(p model.CParam) string { return model.Declare(p.CType(), p.Name) })
		arguments := cgen.List(call, func(p model.CParam) string { return p.Name })
		fmt.Printf("%s %s(%s) { %sREAL(%[2]s)(%[5]s); }\n", result, call.C, cmp.Or(parameters, "void"), pass, arguments)
	}
}
