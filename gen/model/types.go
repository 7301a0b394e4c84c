package model

import (
	"go/ast"
	"go/constant"
	"go/types"
	"strings"
)

// declareType names a type, and returns a function that fills it in.
func (l *loader) declareType(group *ast.GenDecl, spec *ast.TypeSpec) (fill func()) {
	name := spec.Name.Name
	fill = func() {}
	directives := l.directives(group.Doc, spec.Doc)
	if directives.has("go-only") {
		l.goOnly[name] = true
		return fill
	}

	t := Type{Go: name}
	decl := &Decl{}
	c := Prefix + Name(name).Snake()
	underlying := l.pkg.TypesInfo.Defs[spec.Name].Type().Underlying()
	fields, isStruct := spec.Type.(*ast.StructType)
	signature, isFunc := underlying.(*types.Signature)
	switch {
	case spec.TypeParams != nil || spec.Assign.IsValid():
		l.refuse(spec.Pos(), "type %s is generic or an alias", name)
		return fill
	case name == "Handle":
		t.Kind = AnyHandle
	case name == "Ptr":
		t.Kind = Ptr
	case types.ExprString(spec.Type) == "Handle":
		t.Kind, t.Handle = HandleKind, &Handle{Vouched: directives.has("vouched")}
		decl = &t.Handle.Decl
		l.api.Handles = append(l.api.Handles, t.Handle)
	case underlying == types.Typ[types.Int32]:
		t.Kind, t.Enum = EnumKind, &Enum{}
		decl = &t.Enum.Decl
		if name == "Code" {
			c, l.api.Status = Prefix+"status", t.Enum
		} else {
			l.api.Enums = append(l.api.Enums, t.Enum)
		}
	case isStruct:
		t.Kind, t.Struct = StructKind, &Struct{Layout: layoutOf(name)}
		decl = &t.Struct.Decl
		l.api.Structs = append(l.api.Structs, t.Struct)
		fill = func() { l.lowerFields(t, fields) }
	case isFunc:
		t.Kind = CallbackKind
		t.Callback = &Callback{Once: name == "HostFunc" || name == "Notice", InStream: name == "HostFunc"}
		decl = &t.Callback.Decl
		l.api.Callbacks = append(l.api.Callbacks, t.Callback)
		fill = func() { l.lowerCallback(t.Callback, spec, signature) }
	default:
		l.refuse(spec.Pos(), "type %s is not a handle, an int32 enum, a struct or a callback", name)
		return fill
	}
	*decl = Decl{Name: Name(name), C: l.claim(spec.Pos(), c)}
	l.document(decl, name, nil, spec.Doc, spec.Comment, group.Doc)
	l.types[name], l.refs[name] = t, &Ref{C: c, Type: t}
	return fill
}

func layoutOf(name string) Layout {
	switch {
	case strings.HasSuffix(name, "Options"):
		return Options
	case strings.HasSuffix(name, "Info"), strings.HasSuffix(name, "Stats"):
		return Result
	default:
		return Plain
	}
}

func (l *loader) lowerFields(owner Type, node *ast.StructType) {
	s := owner.Struct
	vars := l.pkg.TypesInfo.TypeOf(node).(*types.Struct)
	next := 0
	for _, line := range node.Fields.List {
		goOnly := l.directives(line.Doc, line.Comment).has("go-only")
		for range max(1, len(line.Names)) {
			v := vars.Field(next)
			next++
			t := l.typeOf(v.Type())
			switch {
			case (goOnly || !v.Exported()) && s.Layout != Plain:
				continue
			case goOnly || !v.Exported():
				l.refuse(v.Pos(), "C shares the memory of a %s, so it cannot hide field %s", s.Name, v.Name())
			case t.Kind == String && s.Layout == Result:
				t.Kind = Text
			case !t.IsScalar() && (t.Kind != String || s.Layout != Options):
				l.refuse(v.Pos(), "field %s.%s cannot have type %s", s.Name, v.Name(), l.spell(v.Type()))
			}
			field := &Field{Decl{Name: Name(v.Name()), C: cName(Name(v.Name()), t)}, t}
			l.document(&field.Decl, owner.Go, nil, line.Doc, line.Comment)
			l.refs[owner.Go+"."+v.Name()] = &Ref{C: field.C, Type: owner, Field: field}
			s.Fields = append(s.Fields, field)
		}
	}
	if len(s.Fields) == 0 {
		l.refuse(node.Pos(), "struct %s has no exported field", s.Name)
	}
}

func (l *loader) lowerCallback(c *Callback, spec *ast.TypeSpec, signature *types.Signature) {
	if signature.Results().Len() > 0 {
		l.refuse(spec.Pos(), "callback %s cannot return a result", c.Name)
	}
	for v := range signature.Params().Variables() {
		p := l.value(v, "")
		if p.Type.Kind == Status {
			p.C = "status"
		} else if !p.Type.IsScalar() || p.Type.Kind == HandleKind || p.Type.Kind == EnumKind {
			l.refuse(v.Pos(), "callback %s cannot take a %s", c.Name, l.spell(v.Type()))
		}
		c.Params = append(c.Params, p)
	}
}

func (l *loader) lowerConstants(group *ast.GenDecl, spec *ast.ValueSpec) {
	if l.directives(group.Doc, spec.Doc).has("go-only") {
		return
	}
	for _, ident := range spec.Names {
		if !ident.IsExported() {
			continue
		}
		object := l.pkg.TypesInfo.Defs[ident]
		t := l.typeOf(object.Type())
		c, isConstant := object.(*types.Const)
		if !isConstant || t.Kind != EnumKind {
			l.refuse(ident.Pos(), "%s is not a constant of an enum", ident.Name)
			continue
		}
		name := Name(ident.Name)
		m := &Member{Decl: Decl{Name: name, C: l.claim(ident.Pos(), strings.ToUpper(Prefix)+name.Upper())}}
		m.Short = shortName(name, t.Enum)
		m.Value, _ = constant.Int64Val(c.Val())
		l.document(&m.Decl, t.Go, nil, spec.Doc, spec.Comment)
		l.refs[ident.Name] = &Ref{C: m.C, Type: t, Member: m}
		t.Enum.Members = append(t.Enum.Members, m)
	}
}

// shortName drops the enum's name, or its first word: ArgRead of ArgKind is Read.
func shortName(member Name, enum *Enum) Name {
	first, _, _ := strings.Cut(enum.Name.Snake(), "_")
	for _, prefix := range []string{string(enum.Name), capitalize(first), "Err"} {
		if short, ok := strings.CutPrefix(string(member), prefix); ok && short != "" {
			return Name(short)
		}
	}
	return member
}
