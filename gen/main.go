// Command gen writes the C ABI and the language bindings from the declarations of package core.
//
// Run it from the root of the repository. To add a language, write an [emit.Emitter] and list it in
// emitters.
package main

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"

	"github.com/gpupool/gpupool/gen/cabi"
	"github.com/gpupool/gpupool/gen/csharp"
	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
	"github.com/gpupool/gpupool/gen/python"
	"github.com/gpupool/gpupool/gen/rust"
)

var emitters = []emit.Emitter{
	cabi.Header,
	cabi.Entries,
	cabi.Exports,
	python.Emit,
	csharp.Emit,
	rust.Emit,
}

func main() {
	root := flag.String("root", ".", "the `folder` that holds core, and receives the output")
	check := flag.Bool("check", false, "write nothing, and fail if any output is stale")
	flag.Parse()
	if err := run(*root, *check); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(root string, check bool) error {
	api, err := model.Load(filepath.Join(root, "core"))
	if err != nil {
		return err
	}
	var files []emit.File
	for _, emitter := range emitters {
		emitted, err := emitter(api)
		if err != nil {
			return err
		}
		files = append(files, emitted...)
	}

	var errs []error
	for _, file := range files {
		path := filepath.Join(root, file.Path)
		switch old, _ := os.ReadFile(path); {
		case bytes.Equal(old, file.Content):
		case check:
			errs = append(errs, fmt.Errorf("%s is stale: run `make generate`", file.Path))
		default:
			errs = append(errs, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, file.Content, 0o644))
		}
	}
	return errors.Join(errs...)
}
