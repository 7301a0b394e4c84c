package model

import (
	"cmp"
	"go/ast"
	"go/token"
	"go/types"
	"slices"
	"strings"
)

func (l *loader) lowerFunc(decl *ast.FuncDecl) {
	directives := l.directives(decl.Doc)
	if !decl.Name.IsExported() || directives.has("go-only") {
		return
	}
	pos, name := decl.Pos(), Name(decl.Name.Name)
	signature := l.pkg.TypesInfo.Defs[decl.Name].Type().(*types.Signature)
	f := &Func{
		Decl:       Decl{Name: name, C: Prefix + name.Snake()},
		Destructor: directives.has("destructor"), Blocking: directives.has("blocking"),
		Property: directives.has("property"), Borrowed: directives.has("borrowed"),
		Queued: directives.has("queued"),
	}
	owner, key := "", string(name)
	if recv := signature.Recv(); recv != nil {
		owner, _, _ = strings.Cut(strings.TrimPrefix(l.spell(recv.Type()), "*"), "[")
		if !token.IsExported(owner) || l.goOnly[owner] {
			return
		}
		t := l.typeOf(recv.Type())
		if t.Kind != HandleKind {
			l.refuse(pos, "%s.%s: only handles have methods, on a value receiver", owner, name)
			return
		}
		f.Owner, f.C, key = t.Handle, t.Handle.C+"_"+name.Snake(), owner+"."+key
		f.Receiver = &Value{Name: t.Handle.Name, C: cName(t.Handle.Name, t), Type: t}
	}
	if signature.TypeParams() != nil || signature.Variadic() {
		l.refuse(pos, "%s is generic or variadic", key)
		return
	}

	known := len(l.errs)
	l.lowerParams(f, signature)
	l.lowerResults(f, signature)
	if len(l.errs) > known {
		return
	}
	l.applyDirectives(f, decl, directives)
	for _, v := range f.Inputs() {
		byType := v.Type.Kind == HandleKind && v.Type.Handle.Vouched && !f.Destructor && !f.Property
		v.Vouched = v.Vouched || byType || v == f.Receiver && directives.has("vouched")
	}
	l.classify(f, pos)
	l.lowerToC(f, pos)
	l.document(&f.Decl, owner, f.Params, decl.Doc)
	l.refs[key] = &Ref{C: f.C, Func: f}
	if f.Owner != nil {
		f.Owner.Methods = append(f.Owner.Methods, f)
	} else {
		l.api.Functions = append(l.api.Functions, f)
	}
}

func (l *loader) value(v *types.Var, unnamed Name) *Value {
	name, t := cmp.Or(Name(strings.Trim(v.Name(), "_")), unnamed), l.typeOf(v.Type())
	if name == "" {
		l.errorf(v.Pos(), "a parameter, or one of several results, has no name")
	}
	return &Value{Name: name, C: cName(name, t), Type: t}
}

func (l *loader) lowerParams(f *Func, signature *types.Signature) {
	for v := range signature.Params().Variables() {
		p := l.value(v, "")
		if t := p.Type; t.Kind == 0 || t.Kind == Status || t.Kind == StructKind && t.Struct.Layout == Result {
			l.refuse(v.Pos(), "%s cannot take a %s", f.Name, l.spell(v.Type()))
		}
		p.Optional = p.Type.Kind == StructKind && p.Type.Struct.Layout == Options
		f.Params = append(f.Params, p)
	}
}

func (l *loader) lowerResults(f *Func, signature *types.Signature) {
	results := slices.Collect(signature.Results().Variables())
	if last := len(results) - 1; last >= 0 && l.typeOf(results[last].Type()).Kind == Status {
		f.Fallible, results = true, results[:last]
	}
	var unnamed Name
	if len(results) == 1 {
		unnamed = "out"
	}
	for _, v := range results {
		r := l.value(v, unnamed)
		switch t := r.Type; {
		case t.Kind == String:
			r.Type.Kind = OwnedString
		case !t.IsScalar() && (t.Kind != StructKind || t.Struct.Layout == Options):
			l.refuse(v.Pos(), "%s cannot return a %s", f.Name, l.spell(v.Type()))
		}
		f.Results = append(f.Results, r)
	}
}

func (l *loader) applyDirectives(f *Func, decl *ast.FuncDecl, directives directives) {
	byName := map[string]*Value{}
	for _, p := range f.Params {
		byName[string(p.Name)] = p
	}
	if decl.Recv != nil && len(decl.Recv.List[0].Names) == 1 {
		byName[decl.Recv.List[0].Names[0].Name] = f.Receiver
	}
	var foreign *Value
	for _, directive := range valueDirectives {
		for _, name := range directives[directive] {
			switch v := byName[name]; {
			case v == nil:
				l.errorf(decl.Pos(), "//gpupool:%s: %s has no parameter %s", directive, f.Name, name)
			case directive == "optional" && v != f.Receiver:
				v.Optional = true
			case directive == "out" && v.Type.Kind == Slice:
				v.Out = true
			case directive == "foreign" && v.Type.Kind == Uintptr:
				v.Vouched, foreign = true, v
			case directive == "foreign" && v.Type.Kind == Bool && foreign != nil:
				foreign.Lasting = v
			case directive == "consumes" && v.Type.Kind == HandleKind:
				v.Consumed = true
			case directive == "parent" && (v.Type.Kind == HandleKind || v.Type.Kind == Slice):
				v.Parent = true
			default:
				l.errorf(decl.Pos(), "//gpupool:%s does not apply to %s", directive, name)
			}
		}
	}
	if i := slices.IndexFunc(f.Params, func(p *Value) bool { return p.Type.Kind == Slice && !p.Out }); i >= 0 {
		for _, p := range f.Params {
			if p.Out && !p.Type.IsBytes() {
				p.SameLen = f.Params[i]
			}
		}
	}
}

// classify works out the call's part in the life of handles and callbacks.
func (l *loader) classify(f *Func, pos token.Pos) {
	var returned *Handle
	if len(f.Results) > 0 {
		returned = f.Results[0].Type.Handle
	}
	verb, _, _ := strings.Cut(f.Name.Snake(), "_")
	f.Frees = f.Destructor || (verb == "free" || verb == "release") && len(f.Results) == 0
	f.Retry = f.Fallible && !f.Frees
	f.Opens = f.Owner == nil && returned != nil
	if f.Opens && f.Name == "Open" {
		returned.Constructor = f
	}
	for _, p := range f.Params {
		if p.Type.Kind != CallbackKind {
			continue
		}
		f.Retry = false // the first failure has destroyed the user data
		if p.Type.Callback.Once {
			continue
		}
		if returned == nil {
			l.refuse(pos, "%s takes a repeating callback, so it must return the handle that ends it", f.Name)
		} else {
			returned.HoldsCallback = true
		}
	}

	switch {
	case !f.Fallible && (f.Owner != nil || len(f.Results) > 0 || f.Name != "Discard" && f.Name != "Quiesce"):
		l.refuse(pos, "%s must return an error last", f.Name)
	case f.Queued && (!f.Frees || f.Owner == nil || len(f.Params) != 1 || f.Params[0].Type.Kind != Ptr):
		l.errorf(pos, "queued call %s must be a method that frees one address", f.Name)
	case f.Property && (f.Owner == nil || len(f.Params) > 0 || len(f.Results) != 1):
		l.errorf(pos, "property %s must be a method with no parameter and one result", f.Name)
	case f.Destructor && (f.Owner == nil || len(f.Params)+len(f.Results) > 0):
		l.errorf(pos, "destructor %s must be a method that takes nothing and returns only an error", f.Name)
	case f.Destructor && f.Owner.Destructor != nil:
		l.errorf(pos, "%s already has the destructor %s", f.Owner.Name, f.Owner.Destructor.Name)
	case f.Destructor:
		f.Owner.Destructor = f
	}
}

func (l *loader) lowerToC(f *Func, pos token.Pos) {
	// Pool.Stats would clash with the type PoolStats, so all calls that fill a struct say "get".
	if len(f.Params) == 0 && len(f.Results) == 1 && f.Results[0].Type.Kind == StructKind &&
		f.Results[0].Type.Struct.Layout == Result {
		f.C = strings.TrimSuffix(f.C, f.Name.Snake()) + "get_" + f.Name.Snake()
	}
	l.claim(pos, f.C)

	add := func(name string, role Role, v *Value) {
		if slices.ContainsFunc(f.CParams, func(p CParam) bool { return p.Name == name }) {
			l.errorf(pos, "%s would have two C parameters named %s", f.Name, name)
		}
		f.CParams = append(f.CParams, CParam{name, role, v})
	}
	for _, v := range f.Inputs() {
		if v != f.Receiver && f.Receiver != nil && v.C == f.Receiver.C {
			v.C = "other_" + v.C
		}
		switch {
		case v.Type.Kind == Slice:
			add(v.C, SliceData, v)
			add(v.C+"_len", SliceLen, v)
		case v.Type.Kind == CallbackKind:
			add(v.C, ByValue, v)
			add(v.C+"_data", UserData, v)
			add(v.C+"_destroy", DestroyParam, v)
		case v.Type.Kind == StructKind && v.Type.Struct.Layout == Options:
			add(v.C, OptionsPtr, v)
		default:
			add(v.C, ByValue, v)
		}
	}
	for _, v := range f.Results {
		if v.Name != "out" {
			v.C = "out_" + v.C
		} else if slices.ContainsFunc(f.Params, func(p *Value) bool { return p.C == v.C }) {
			v.C = "result"
		}
		add(v.C, ResultPtr, v)
	}
}
