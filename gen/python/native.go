package python

import (
	"fmt"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func nativeFile(api *model.API, fingerprint string) emit.File {
	n := native{&emit.Writer{Tab: "  "}}
	n.Line("// %s\n\n#include \"native.h\"\n\nconst char fingerprint[] = %q;", emit.Banner, fingerprint)
	for _, s := range api.Structs {
		n.structure(api, s)
	}
	for _, c := range api.Callbacks {
		n.trampoline(c)
	}
	n.Line("")
	for _, f := range api.Calls() {
		n.Line("FUNCTION(%s);", callName(f))
	}
	for _, f := range api.Calls() {
		n.call(f)
	}
	n.Line("\nconst Call calls[] = {")
	for _, f := range api.Calls() {
		n.Line("  ENTRY(%s),", callName(f))
	}
	n.Line("  {.symbol = NULL},\n};")
	n.methods(api)
	return n.File("python/native/calls.gen.c")
}

type native struct{ *emit.Writer }

func (n native) structure(api *model.API, s *model.Struct) {
	if taken(api, s) {
		n.Line("\nstatic inline bool to_%s(PyObject *fields, const char *name, void *out) {", s.Name.Snake())
		n.Line("  %s *value = out;", s.C)
		if s.Layout == model.Options {
			n.Line("  value->struct_size = sizeof *value;")
		}
		steps := []string{fmt.Sprintf("has_fields(fields, name, %d)", len(s.Fields))}
		for i, f := range s.Fields {
			steps = append(steps, fmt.Sprintf("to_%s(PyTuple_GetItem(fields, %d), %q, &value->%s)",
				converter(f.Type), i, ident(f.Name), f.C))
		}
		n.Line("  return %s;\n}", strings.Join(steps, " &&\n         "))
	}
	if returned(api, s) {
		n.Line("\nstatic inline PyObject *from_%s(const void *in) {\n  const %s *value = in;", s.Name.Snake(), s.C)
		n.Indent(func() {
			n.tuple("return ", emit.Map(s.Fields, func(f *model.Field) string { return lift(f.Type, "value->"+f.C) }))
		})
		n.Line("}")
	}
}

func lift(t model.Type, value string) string {
	if t.Kind == model.Slice {
		return fmt.Sprintf("from_array(&%s, from_%s)", value, converter(*t.Elem))
	}
	return fmt.Sprintf("from_%s(&%s)", converter(t), value)
}

func (n native) tuple(before string, items []string) {
	format := quote("(" + strings.Repeat("N", len(items)) + ")")
	n.List(before+"Py_BuildValue(", append([]string{format}, items...), "", ");")
}

func (n native) trampoline(c *model.Callback) {
	params := emit.Map(c.Params, func(v *model.Value) string { return ", " + model.Declare(v.Type.C(), v.C) })
	n.Line("\nstatic void run_%s(void *function%s) {", c.Name.Snake(), strings.Join(params, ""))
	n.Indent(func() {
		n.Line("PyGILState_STATE gil = PyGILState_Ensure();")
		n.tuple("PyObject *args = ", emit.Map(c.Params, func(v *model.Value) string { return lift(v.Type, v.C) }))
		n.Line("run_callback(function, args);\nPyGILState_Release(gil);")
	})
	n.Line("}")
}

func (n native) call(f *model.Func) {
	n.Line("\nCALL(%s) {", callName(f))
	n.Indent(func() {
		n.Line("if (!has_arity(count, %d)) return NULL;", len(f.Inputs()))
		for i, v := range f.Inputs() {
			n.argument(v, fmt.Sprintf("args[%d], %q", i, argName(f, v)))
		}
		n.invoke(f)
		n.unlessInterrupted(f, ownedOutputs(f))
		n.returning(emit.Map(f.Outputs(), func(v *model.Value) string { return lift(v.Type, "c_"+v.C) }))
	})
	n.Line("}")
}

// invoke declares the results and calls the library, once the arguments are in their locals.
func (n native) invoke(f *model.Func) {
	for _, r := range f.Results {
		size := ""
		if r.Type.Kind == model.StructKind && r.Type.Struct.Layout == model.Result {
			size = " = {.struct_size = sizeof c_" + r.C + "}"
		}
		n.Line("%s%s;", model.Declare(r.Type.C(), "c_"+r.C), size)
	}

	macro := "CHECK"
	if f.Retry {
		macro = "CHECK_OR_COLLECT"
	} else if !f.Fallible {
		macro = "WITHOUT_GIL"
	}
	// A callback's reference is taken while the GIL is held, once nothing else can fail.
	for _, p := range f.Params {
		if p.Type.Kind == model.CallbackKind {
			n.Line("Py_XINCREF(c_%s);", p.C)
		}
	}
	n.List(macro+"(fn_"+callName(f)+"(", emit.Map(f.CParams, nativeArgument), "", "));")
}

// unlessInterrupted gives back raw addresses, and the handles that are to be returned as mere numbers,
// if a signal handler raises. Left to the interpreter, it would do so before anyone has them.
func (n native) unlessInterrupted(f *model.Func, handles []*model.Value) {
	undo := emit.Map(handles, func(v *model.Value) string {
		if v.Type.Kind == model.Slice {
			return "discard_all(&c_" + v.C + ")"
		}
		return "discard(c_" + v.C + ")"
	})
	if free, ok := frees[f.C]; ok {
		out := f.Outputs()[0]
		ptrs := "c_" + out.C
		if out.Type.Kind == model.Slice {
			ptrs += ".buf, " + ptrs + ".len"
		}
		undo = append(undo, fmt.Sprintf("fn_%s(c_%s, %s%s)", strings.TrimPrefix(free.call, model.Prefix), f.Receiver.C, ptrs, free.after))
	}
	if len(undo) > 0 {
		n.Line("UNDO_IF_INTERRUPTED(%s);", strings.Join(undo, "; "))
	}
}

func (n native) returning(outputs []string) {
	switch len(outputs) {
	case 0:
		n.Line("return Py_NewRef(Py_None);")
	case 1:
		n.Line("return %s;", outputs[0])
	default:
		n.tuple("return ", outputs)
	}
}

func (n native) argument(v *model.Value, source string) {
	local := "c_" + v.C
	var declaration, convert string
	switch t := v.Type; {
	case t.IsBytes():
		declaration, convert = "BORROWED("+local+")", fmt.Sprintf("borrow(%s, %t, &%s)", source, v.Out, local)
	case t.Kind == model.CallbackKind:
		declaration, convert = "PyObject *"+local, fmt.Sprintf("to_callback(%s, &%s)", source, local)
	case isCount(v):
		declaration, convert = fmt.Sprintf("ARRAY(%s, %s)", local, t.C()), fmt.Sprintf("to_length(%s, &%s)", source, local)
	case t.Kind == model.Slice:
		declaration = fmt.Sprintf("ARRAY(%s, %s)", local, t.C())
		convert = fmt.Sprintf("to_array(%s, to_%s, &%s)", source, converter(*t.Elem), local)
	default:
		declaration, convert = model.Declare(t.C(), local), fmt.Sprintf("to_%s(%s, &%s)", converter(t), source, local)
	}
	n.Line("%s;\nif (!%s) return NULL;", declaration, convert)
}

func nativeArgument(p model.CParam) string {
	local := "c_" + p.Value.C
	switch {
	case p.Role == model.SliceData:
		return local + ".buf"
	case p.Role == model.SliceLen:
		return local + ".len"
	case p.Role == model.OptionsPtr || p.Role == model.ResultPtr:
		return "&" + local
	case p.Role == model.DestroyParam:
		return local + " ? drop_callback : NULL"
	case p.Role == model.ByValue && p.Value.Type.Kind == model.CallbackKind:
		return local + " ? run_" + p.Value.Type.Callback.Name.Snake() + " : NULL"
	default:
		return local
	}
}
