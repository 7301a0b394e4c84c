package main

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"log"
	"path"
	"slices"
	"strings"

	"golang.org/x/tools/cover"

	"github.com/gpupool/gpupool/gen/model"
)

func printCovered(calls []*model.Func, profile string) {
	files, err := cover.ParseProfilesFromReader(strings.NewReader(profile))
	if err != nil {
		log.Fatal(err)
	}
	var entered []string
	for _, file := range files {
		if path.Base(path.Dir(file.FileName)) == "core" {
			entered = append(entered, enteredIn(file)...)
		}
	}
	for _, call := range calls {
		name := string(call.Name)
		if call.Owner != nil {
			name = string(call.Owner.Name) + "." + name
		}
		if slices.Contains(entered, name) {
			fmt.Println(call.C)
		}
	}
}

// enteredIn names the functions of a file, such as Open and Pool.Trim, of which some part ran.
func enteredIn(file *cover.Profile) (names []string) {
	positions := token.NewFileSet()
	syntax, err := parser.ParseFile(positions, "core/"+path.Base(file.FileName), nil, 0)
	if err != nil {
		log.Fatal(err)
	}
	for _, declaration := range syntax.Decls {
		function, ok := declaration.(*ast.FuncDecl)
		if !ok {
			continue
		}
		first, last := positions.Position(function.Pos()).Line, positions.Position(function.End()).Line
		ranInside := func(b cover.ProfileBlock) bool { return b.Count > 0 && first <= b.StartLine && b.EndLine <= last }
		if !slices.ContainsFunc(file.Blocks, ranInside) {
			continue
		}
		name := function.Name.Name
		if function.Recv != nil {
			name = types.ExprString(function.Recv.List[0].Type) + "." + name
		}
		names = append(names, name)
	}
	return names
}
