package python

import (
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// hasNativeMethod reports whether C can do all that the method in _api.py does. The others, none of
// which is on a hot path, stay in Python and use the low-level calls.
func hasNativeMethod(f *model.Func) bool {
	if f.Owner == nil || !f.Fallible || len(sizesOf(f)) > 0 || len(ownershipOf(f).parents) > 2 {
		return false
	}
	return !slices.ContainsFunc(f.Params, func(v *model.Value) bool {
		optionalList := v.Optional && v.Type.Kind == model.Slice && !v.Type.IsBytes()
		return v.Consumed || isPath(v) || optionalList || v.Parent && v.Type.Kind == model.Slice ||
			isCount(v) && v.SameLen == nil || !v.Out && !nativeInput(v.Type) ||
			defaultOf(v) != "" && defaultOf(v) != "0"
	}) && !slices.ContainsFunc(f.Outputs(), func(v *model.Value) bool { return !nativeOutput(v.Type) })
}

func nativeInput(t model.Type) bool {
	switch t.Kind {
	case model.Slice:
		return nativeInput(*t.Elem)
	case model.StructKind:
		return !slices.ContainsFunc(t.Struct.Fields, func(f *model.Field) bool { return !nativeInput(f.Type) })
	default:
		return t.Kind == model.String || t.IsScalar() && t.Kind != model.Duration
	}
}

// nativeOutput holds for a handle, and for what the low-level call already returns in its public form.
func nativeOutput(t model.Type) bool {
	return t.Kind == model.HandleKind || raise(narrow(t), "item", "") == "item"
}

// publicConverter is the suffix of the function that converts a public value, not a low-level one.
func publicConverter(t model.Type) string {
	switch t.Kind {
	case model.EnumKind:
		return t.Enum.Name.Snake() + "_member"
	case model.StructKind:
		return t.Struct.Name.Snake() + "_record"
	default:
		return converter(t)
	}
}

// methods writes the methods, the converters that they need, and the tables that bind reads.
func (n native) methods(api *model.API) {
	for _, e := range api.Enums {
		n.member(e)
	}
	inC := slices.DeleteFunc(api.Calls(), func(f *model.Func) bool { return !hasNativeMethod(f) })
	for _, s := range api.Structs {
		if s.Layout == model.Plain && carries(inC, arguments, s) {
			n.record(model.Type{Kind: model.StructKind, Struct: s})
		}
	}
	n.Line("")
	for _, h := range api.Handles {
		n.Line("static PyObject *class_%s;", h.Name.Snake())
	}
	n.Line("\nconst Class classes[] = {")
	for _, h := range api.Handles {
		n.Line("  {%q, &class_%s},", h.Name, h.Name.Snake())
	}
	n.Line("  {.name = NULL},\n};")

	var entries []string
	for _, h := range api.Handles {
		for _, f := range h.Methods {
			if hasNativeMethod(f) {
				n.method(f)
				entries = append(entries, fmt.Sprintf("METHOD_ENTRY(%q, %q, %s)", h.Name, methodName(f), callName(f)))
			}
		}
		if h.Destructor != nil {
			n.Line("\nEXIT(%s, %q)", h.Name.Snake(), methodName(h.Destructor))
			entries = append(entries, fmt.Sprintf("EXIT_ENTRY(%q, %s)", h.Name, h.Name.Snake()))
		}
	}
	n.Line("")
	n.List("Method methods[] = {", append(entries, "{.owner = NULL}"), ",", "};")
}

func (n native) member(e *model.Enum) {
	n.Line("\nstatic inline bool to_%s_member(PyObject *value, const char *name, void *out) {", e.Name.Snake())
	n.Indent(func() {
		members := emit.Map(e.Members, func(m *model.Member) string { return fmt.Sprintf("{%q, %d}", m.Short.Snake(), m.Value) })
		n.List("static const Member members[] = {", append(members, "{0}"), ",", "};")
		n.Line("return to_member(value, name, members, out);")
	})
	n.Line("}")
}

func (n native) record(t model.Type) {
	n.Line("\nstatic inline bool to_%s(PyObject *record, const char *name, void *out) {", publicConverter(t))
	n.Line("  %s *value = out;", t.Struct.C)
	for _, f := range t.Struct.Fields {
		n.Line("  FIELD(record, %q, to_%s, &value->%s);", ident(f.Name), publicConverter(f.Type), f.C)
	}
	n.Line("  return true;\n}")
}

func (n native) method(f *model.Func) {
	params, _ := signature(f)
	source := func(name string) string {
		return fmt.Sprintf("args[%d]", slices.IndexFunc(params, func(p param) bool { return p.name == name }))
	}
	n.Line("\nMETHOD(%s) {", callName(f))
	n.Indent(func() {
		names := emit.Map(params, func(p param) string { return quote(p.name) })
		n.List("UNPACK(", append([]string{quote(methodName(f)), fmt.Sprint(required(params))}, names...), "", ");")
		n.Line("%s = handle_of(self);", model.Declare(f.Receiver.Type.C(), "c_"+f.Receiver.C))
		for _, v := range f.Params {
			n.parameter(v, source)
		}
		if revokes(f) {
			n.Line("REVOKE_VIEWS(self);")
		}
		if checksLayout(f) {
			n.Line(`if (!check_layout(self, %s, &c_data, "data", !is_set(%s))) return NULL;`, source("data"), source("offset"))
		}
		if checksSource(f) {
			n.Line("if (!check_source(self, %s)) return NULL;", source("source"))
		}
		n.invoke(f)
		n.unlessInterrupted(f, nil)

		own := ownershipOf(f)
		parents := emit.Map(own.parents, func(v *model.Value) string {
			if v == f.Receiver {
				return "self"
			}
			return source(ident(v.Name))
		})
		if len(own.replaced) > 0 {
			n.Line("((Object *)self)->owned = false;")
		} else if len(own.ended) > 0 {
			n.Line("end_object(self);")
		}
		n.returning(emit.Map(f.Outputs(), func(v *model.Value) string {
			if v.Type.Kind != model.HandleKind {
				return lift(narrow(v.Type), "c_"+v.C)
			}
			return adopt(f, v, parents)
		}))
	})
	n.Line("}")
}

func adopt(f *model.Func, v *model.Value, parents []string) string {
	flags := "0"
	if owns(f, v.Type.Handle) {
		flags = "OWNED"
	}
	if grantsWriting(f) {
		flags += " | WRITABLE"
	}
	return fmt.Sprintf("adopt(class_%s, c_%s, %s, LINEAGE%s)", v.Type.Handle.Name.Snake(), v.C, flags,
		parenthesized(append([]string{fmt.Sprint(len(parents))}, parents...)))
}

// parameter converts the arguments that make up v. source spells the argument that has a name.
func (n native) parameter(v *model.Value, source func(name string) string) {
	local, name := "c_"+v.C, ident(v.Name)
	convert := func(t model.Type, name, target, condition string) {
		if condition != "" {
			condition = fmt.Sprintf(condition, source(name)) + " && "
		}
		n.Line("if (%s!to_%s(%s, %q, &%s)) return NULL;", condition, publicConverter(t), source(name), name, target)
	}
	switch t := v.Type; {
	case isCount(v):
		n.Line("ARRAY(%s, %s);\nif (!make_room(&%[1]s, c_%[3]s.len)) return NULL;", local, t.C(), v.SameLen.C)
	case t.IsBytes() && v.Optional:
		n.Line("BORROWED(%s);", local)
		n.Line("if (is_set(%s) && !borrow(%[1]s, %q, %t, &%s)) return NULL;", source(name), name, v.Out, local)
	case t.IsBytes():
		n.argument(v, source(name)+", "+quote(name))
	case t.Kind == model.Slice:
		n.Line("ARRAY(%s, %s);", local, t.C())
		n.Line("if (!to_array(%s, %q, to_%s, &%s)) return NULL;", source(name), name, publicConverter(*t.Elem), local)
	case t.Kind == model.StructKind && t.Struct.Layout == model.Options:
		n.Line("%s %s = {.struct_size = sizeof %[2]s};", t.Struct.C, local)
		for _, field := range t.Struct.Fields {
			convert(field.Type, ident(field.Name), local+"."+field.C, "is_set(%s)")
		}
	case defaultOf(v) != "":
		n.Line("%s = 0;", model.Declare(t.C(), local))
		convert(t, name, local, "%s")
	case v.Optional && t.Kind != model.StructKind:
		zero := "0"
		if t.Kind == model.String {
			zero = `""`
		}
		n.Line("%s = %s;", model.Declare(t.C(), local), zero)
		convert(t, name, local, "is_set(%s)")
	default:
		n.Line("%s;", model.Declare(t.C(), local))
		convert(t, name, local, "")
	}
}
