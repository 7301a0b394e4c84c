package csharp

import (
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// method writes a function, a method, a property or a constructor.
func (f file) method(call *model.Func) {
	doc := call.Doc
	if call.Blocking {
		doc = doc.Note("May block the calling thread.")
	}
	if call.Borrowed {
		doc = doc.Note("The result is borrowed: it need not be disposed.")
	}
	f.doc(doc)

	modifiers, name := resultType(call)+" ", methodName(call)
	if call.Owner == nil {
		modifiers = "static " + modifiers
	}
	switch {
	case call.Property:
		f.Line("public %s%s", modifiers, name)
		f.braces(func() {
			f.Line("get")
			f.body(call)
		})
		return
	case isConstructor(call):
		f.List("public "+name+"(", declare(call.Params, paramType), "", ")")
		name = call.Name.Pascal()
		f.Indent(func() { f.List(": base("+name+"(", paramNames(call), "", "), owned: true) { }") })
		f.Line("")
		f.List("private static ulong "+name+"(", declare(call.Params, paramType), "", ")")
	case slices.ContainsFunc(call.Params, func(v *model.Value) bool { return v.Type.IsBytes() }):
		// A span of bytes ends at 2 GiB, so typed callers need a way in that keeps their elements.
		f.List("public "+modifiers+name+"(", declare(call.Params, paramType), "", ") =>")
		f.Indent(func() { f.List(name+"Elements(", paramNames(call), "", ");") })
		f.Line("")
		f.List("internal "+modifiers+name+"Elements<T>(", declare(call.Params, genericType), "", ")")
		f.Line("    where T : unmanaged")
	default:
		f.List("public "+modifiers+name+"(", declare(call.Params, paramType), "", ")")
	}
	f.body(call)
}

func genericType(v *model.Value) string {
	if v.Type.IsBytes() {
		return spanOf(v, "T")
	}
	return paramType(v)
}

func paramNames(call *model.Func) []string {
	return emit.Map(call.Params, func(v *model.Value) string { return ident(v.Name) })
}

// declare spells the parameters. Only those after the last required one can have a default.
func declare(params []*model.Value, spell func(*model.Value) string) []string {
	declared := make([]string, len(params))
	trailing := true
	for i, v := range slices.Backward(params) {
		declared[i] = spell(v) + " " + ident(v.Name)
		switch trailing = trailing && v.Optional; {
		case trailing && isReference(v.Type):
			declared[i] += " = null"
		case trailing:
			declared[i] += " = default"
		}
	}
	return declared
}

func resultType(call *model.Func) string {
	switch len(call.Results) {
	case 0:
		return "void"
	case 1:
		return publicType(call.Results[0].Type)
	default:
		return tuple(emit.Map(call.Results, func(v *model.Value) string {
			return publicType(v.Type) + " " + v.Name.Pascal()
		}))
	}
}

func tuple(items []string) string {
	if len(items) == 1 {
		return items[0]
	}
	return "(" + strings.Join(items, ", ") + ")"
}

func (f file) body(call *model.Func) {
	b := plan(call)
	f.braces(func() {
		f.lines(b.checks, b.setUp)
		invoke := func() {
			f.lines(b.pinned)
			f.invoke(call, b.args)
		}
		if f.lines(b.pins); len(b.pins) > 0 {
			f.braces(invoke)
		} else {
			invoke()
		}
		f.lines(b.after)
		if len(b.results) > 0 {
			f.Line("return %s;", tuple(b.results))
		}
	})
}

func (f file) lines(groups ...[]string) {
	for _, line := range slices.Concat(groups...) {
		f.Line("%s", line)
	}
}

func (f file) invoke(call *model.Func, args []string) {
	open := "Native." + call.C + "("
	check := func() { f.List("Status.Check("+open, args, "", "));") }
	switch {
	case call.Retry:
		f.List("if (Status.ShouldRetry("+open, args, "", ")))")
		f.braces(check)
	case call.Fallible:
		check()
	default:
		f.List(open, args, "", ");")
	}
}
