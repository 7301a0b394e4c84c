package model

import (
	"cmp"
	"errors"
	"fmt"
	"go/ast"
	"go/token"
	"go/types"
	"slices"

	"golang.org/x/tools/go/packages"
)

type loader struct {
	pkg    *packages.Package
	api    API
	types  map[string]Type      // by Go name
	goOnly map[string]bool      // the types that are left out
	refs   map[string]*Ref      // what docs can mention: Name and Type.Name
	cNames map[string]token.Pos // C has one namespace
	docs   []func()             // docs are parsed last, once every name is known
	errs   []error
}

// Load lowers the Go package in dir. Its error lists every declaration that cannot be expressed,
// each with its file and line.
func Load(dir string) (*API, error) {
	mode := packages.NeedName | packages.NeedSyntax | packages.NeedTypes | packages.NeedTypesInfo
	pkgs, err := packages.Load(&packages.Config{Mode: mode, Dir: dir}, ".")
	if err != nil {
		return nil, fmt.Errorf("loading %s: %w", dir, err)
	}
	if len(pkgs) != 1 {
		return nil, fmt.Errorf("%s holds no Go package", dir)
	}
	l := &loader{
		pkg: pkgs[0], api: API{ImportPath: pkgs[0].PkgPath},
		types: map[string]Type{}, goOnly: map[string]bool{},
		refs: map[string]*Ref{}, cNames: map[string]token.Pos{},
	}
	for _, err := range l.pkg.Errors {
		l.errs = append(l.errs, err)
	}
	if len(l.errs) == 0 {
		l.lower()
	}
	if len(l.errs) > 0 {
		return nil, errors.Join(l.errs...)
	}
	return &l.api, nil
}

func (l *loader) lower() {
	files := slices.SortedFunc(slices.Values(l.pkg.Syntax), func(a, b *ast.File) int {
		return cmp.Compare(l.pkg.Fset.File(a.Pos()).Name(), l.pkg.Fset.File(b.Pos()).Name())
	})
	var (
		groups []*ast.GenDecl
		funcs  []*ast.FuncDecl
	)
	for _, file := range files {
		for _, decl := range file.Decls {
			switch decl := decl.(type) {
			case *ast.GenDecl:
				groups = append(groups, decl)
			case *ast.FuncDecl:
				funcs = append(funcs, decl)
			}
		}
	}

	// Types refer to each other in any order, so all are named before any is filled in.
	var fills []func()
	for _, group := range groups {
		for _, spec := range group.Specs {
			if spec, ok := spec.(*ast.TypeSpec); ok && spec.Name.IsExported() {
				fills = append(fills, l.declareType(group, spec))
			}
		}
	}
	for _, fill := range fills {
		fill()
	}
	for _, group := range groups {
		for _, spec := range group.Specs {
			if spec, ok := spec.(*ast.ValueSpec); ok {
				l.lowerConstants(group, spec)
			}
		}
	}
	for _, decl := range funcs {
		l.lowerFunc(decl)
	}
	if l.api.Status == nil {
		l.errorf(files[0].Package, "the package must declare its error codes as type Code int32")
	}
	for _, parse := range l.docs {
		parse()
	}
	l.sortHandles()
}

// sortHandles puts first the handles that the most calls take or return, as a reader needs them.
func (l *loader) sortHandles() {
	uses := map[*Handle]int{}
	for _, f := range l.api.Calls() {
		for _, v := range slices.Concat(f.Inputs(), f.Results) {
			uses[v.Type.Handle]++
		}
		if f.Opens {
			uses[f.Results[0].Type.Handle] += len(l.api.Calls())
		}
	}
	slices.SortStableFunc(l.api.Handles, func(a, b *Handle) int { return uses[b] - uses[a] })
}

func (l *loader) errorf(pos token.Pos, format string, args ...any) {
	at := l.pkg.Fset.Position(pos)
	l.errs = append(l.errs, fmt.Errorf("%s:%d: %s", at.Filename, at.Line, fmt.Sprintf(format, args...)))
}

func (l *loader) refuse(pos token.Pos, format string, args ...any) {
	l.errorf(pos, "%s; change it, or mark the declaration //gpupool:go-only", fmt.Sprintf(format, args...))
}

// claim reserves a name in the header.
func (l *loader) claim(pos token.Pos, c string) string {
	if other, taken := l.cNames[c]; taken {
		l.errorf(pos, "the C name %s is already taken by %s", c, l.pkg.Fset.Position(other))
	}
	l.cNames[c] = pos
	return c
}

// document fills in decl.Doc from the first comment that has text. A bare name in it may be one of
// params, or belong to the type called owner.
func (l *loader) document(decl *Decl, owner string, params []*Value, comments ...*ast.CommentGroup) {
	lookup := func(name string) *Ref {
		if i := slices.IndexFunc(params, func(p *Value) bool { return string(p.Name) == name }); i >= 0 {
			return &Ref{C: params[i].C, Param: params[i]}
		}
		return cmp.Or(l.refs[name], l.refs[owner+"."+name])
	}
	l.docs = append(l.docs, func() {
		for _, comment := range comments {
			if text := comment.Text(); text != "" {
				decl.Doc = parseDoc(text, decl.Name, lookup)
				return
			}
		}
	})
}

// typeOf returns the zero Type for one that cannot cross.
func (l *loader) typeOf(t types.Type) Type {
	switch t := types.Unalias(t).(type) {
	case *types.Basic:
		return Type{Kind: basicKinds[t.Kind()], Go: t.Name()}
	case *types.Slice:
		if elem := l.typeOf(t.Elem()); elem.IsScalar() || elem.Kind == StructKind && elem.Struct.Layout == Plain {
			return Type{Kind: Slice, Elem: &elem}
		}
	case *types.Named:
		switch {
		case t.Obj().Pkg() == l.pkg.Types:
			return l.types[t.Obj().Name()]
		case t.String() == "time.Duration":
			return Type{Kind: Duration, Go: "Duration"}
		case t.String() == "error":
			return Type{Kind: Status, Go: "error"}
		}
	}
	return Type{}
}

var basicKinds = map[types.BasicKind]Kind{
	types.Bool: Bool, types.Uint8: Byte, types.Int32: Int32, types.Int: Int64, types.Int64: Int64,
	types.Uint32: Uint32, types.Uint64: Uint64, types.Uintptr: Uintptr, types.Float64: Float64,
	types.String: String,
}

func (l *loader) spell(t types.Type) string {
	return types.TypeString(t, types.RelativeTo(l.pkg.Types))
}
