package python

import (
	"fmt"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// scalars names the ctypes type of each kind, and its converter: to_NAME in _convert.py and native.h.
var scalars = map[model.Kind]struct{ ctype, name string }{
	model.Bool: {"c_bool", "bool"}, model.Byte: {"c_uint8", "uint8"},
	model.Int32: {"c_int32", "int32"}, model.EnumKind: {"c_int32", "int32"},
	model.Int64: {"c_int64", "int64"}, model.Duration: {"c_int64", "int64"},
	model.Uint32: {"c_uint32", "uint32"}, model.Uint64: {"c_uint64", "uint64"},
	model.Uintptr: {"c_uint64", "uint64"}, model.Ptr: {"c_uint64", "uint64"},
	model.AnyHandle: {"c_uint64", "handle"}, model.HandleKind: {"c_uint64", "handle"},
	model.Float64: {"c_double", "double"}, model.Status: {"c_int32", "status"},
	model.String: {"c_char_p", "string"}, model.OwnedString: {"c_void_p", "owned_string"},
	model.Text: {fmt.Sprintf("c_char * %d", model.TextBytes), "text"},
}

func ctype(t model.Type) string {
	if t.Kind == model.StructKind {
		return t.Go
	}
	return "ct." + scalars[t.Kind].ctype
}

// converter is the suffix of the functions that convert the type.
func converter(t model.Type) string {
	if t.Kind == model.StructKind {
		return t.Struct.Name.Snake()
	}
	return scalars[t.Kind].name
}

// plainType annotates a value of the low-level calls.
func plainType(t model.Type, input bool) string {
	switch t.Kind {
	case model.Bool:
		return "bool"
	case model.Float64:
		return "float"
	case model.String, model.OwnedString, model.Text:
		return "str"
	case model.AnyHandle, model.HandleKind:
		if input {
			return "cv.HasHandle | None"
		}
	case model.StructKind:
		return "cv.Fields"
	case model.CallbackKind:
		return "cv.Function | None"
	case model.Slice:
		if t.IsBytes() {
			return "cv.Bytes"
		} else if input {
			return "cv.Sequence[" + plainType(*t.Elem, true) + "]"
		}
		return "list[" + plainType(*t.Elem, false) + "]"
	}
	return "int"
}

func returns(types []string) string {
	switch len(types) {
	case 0:
		return "None"
	case 1:
		return types[0]
	default:
		return "tuple[" + strings.Join(types, ", ") + "]"
	}
}

// isCount reports whether the low-level call takes a length for this parameter, and returns a list.
func isCount(v *model.Value) bool { return v.Out && !v.Type.IsBytes() }

// argName names a parameter of a low-level call, in its errors too.
func argName(f *model.Func, v *model.Value) string {
	if v != f.Receiver && f.Receiver != nil && ident(v.Name) == ident(f.Receiver.Name) {
		return v.C
	}
	return ident(v.Name)
}

func callsFile(api *model.API, fingerprint string) emit.File {
	f := newFile(api, "The C calls through ctypes. Loading the library swaps in the native module's, if any.")
	f.Line(`import ctypes as ct

from . import _convert as cv
from ._library import Library

_library = Library(abi_version=%d, fingerprint=%q, calls=globals())`, model.ABIVersion, fingerprint)
	for _, s := range api.Structs {
		f.ctypesStruct(s)
	}
	for _, c := range api.Callbacks {
		params, types, args := []string{"token: int"}, []string{"None", "ct.c_size_t"}, []string{}
		for _, p := range c.Params {
			params = append(params, ident(p.Name)+": "+plainType(p.Type, false))
			types = append(types, ctype(p.Type))
			args = append(args, fromC(p.Type, ident(p.Name)))
		}
		f.Line("\n\ndef _run_%s(%s) -> None:", c.Name.Snake(), strings.Join(params, ", "))
		f.Line("    cv.callbacks[token](%s)", strings.Join(args, ", "))
		f.Line("\n\n_%s = ct.CFUNCTYPE(%s)(_run_%s)", c.Name.Upper(), strings.Join(types, ", "), c.Name.Snake())
	}
	for _, call := range api.Calls() {
		f.ctypesCall(call)
	}
	return f.File("python/gpupool/_calls.py")
}

func (f file) ctypesStruct(s *model.Struct) {
	var fields, lowered, lifted []string
	if s.Layout != model.Plain {
		fields = append(fields, `("struct_size", ct.c_size_t)`)
		lowered = append(lowered, "ct.sizeof("+string(s.Name)+")")
	}
	for i, field := range s.Fields {
		name := ident(field.Name)
		fields = append(fields, fmt.Sprintf("(%q, %s)", name, ctype(field.Type)))
		lowered = append(lowered, toC(field.Type, fmt.Sprintf("fields[%d]", i), name))
		lifted = append(lifted, fromC(field.Type, "value."+name))
	}
	f.Line("\n\nclass %s(ct.Structure):", s.Name)
	f.Indent(func() { f.tuple("_fields_ = ", fields) })
	if taken(f.api, s) {
		f.Line("\n\ndef _to_%s(fields: cv.Fields, _name: str) -> %s:", s.Name.Snake(), s.Name)
		f.Indent(func() { f.List("return "+string(s.Name)+"(", lowered, ",", ")") })
	}
	if returned(f.api, s) {
		f.Line("\n\ndef _from_%s(value: %s) -> cv.Fields:", s.Name.Snake(), s.Name)
		f.Indent(func() { f.tuple("return ", lifted) })
	}
}

func (f file) tuple(before string, items []string) {
	if len(items) == 1 {
		f.Line("%s%s", before, tuple(items))
	} else {
		f.List(before+"(", items, ",", ")")
	}
}

func toFunc(t model.Type) string {
	if t.Kind == model.StructKind {
		return "_to_" + converter(t)
	}
	return "cv.to_" + converter(t)
}

func toC(t model.Type, value, name string) string {
	return fmt.Sprintf("%s(%s, %q)", toFunc(t), value, name)
}

func fromC(t model.Type, value string) string {
	switch t.Kind {
	case model.StructKind:
		return "_from_" + converter(t) + "(" + value + ")"
	case model.Text:
		return value + `.decode(errors="replace")`
	case model.OwnedString:
		return "_library.take_string(" + value + ")"
	case model.Status:
		return "_library.error(" + value + ") if " + value + " else None"
	default:
		return value
	}
}

func (f file) ctypesCall(call *model.Func) {
	var params []string
	for _, v := range call.Inputs() {
		if isCount(v) {
			params = append(params, argName(call, v)+": int")
		} else {
			params = append(params, argName(call, v)+": "+plainType(v.Type, true))
		}
	}
	outputs := emit.Map(call.Outputs(), func(v *model.Value) string { return plainType(v.Type, false) })
	f.Line("\n")
	f.List("def "+callName(call)+"(", params, ",", ") -> "+returns(outputs)+":")
	f.Indent(func() {
		var borrows []string
		args := []string{quote(call.C)}
		for _, v := range call.Inputs() {
			args = append(args, f.ctypesArgument(v, argName(call, v), &borrows))
		}
		for _, r := range call.Results {
			size := ""
			if r.Type.Kind == model.StructKind && r.Type.Struct.Layout == model.Result {
				size = "ct.sizeof(" + r.Type.Go + ")"
			}
			f.Line("c_%s = %s(%s)", r.C, ctype(r.Type), size)
			args = append(args, "ct.byref(c_"+r.C+")")
		}

		method := "call"
		if call.Retry {
			method = "call_or_collect"
		} else if !call.Fallible {
			method = "call_void"
		}
		invoke := func() { f.List("_library."+method+"(", args, ",", ")") }
		f.undoing(ctypesUndo(call), func() {
			if len(borrows) == 0 {
				invoke()
			} else {
				f.List("with (", borrows, ",", "):")
				f.Indent(invoke)
			}
			f.returning(emit.Map(call.Outputs(), ctypesOutput))
		})
	})
}

// undoing writes body, and undo for any exception in it. A signal handler, such as Ctrl-C's, can raise
// as any call begins or returns, and does so as a C call returns that the signal came during.
func (f file) undoing(undo []string, body func()) {
	if len(undo) == 0 {
		body()
		return
	}
	f.Line("try:")
	f.Indent(body)
	f.Line("except BaseException:")
	f.Indent(func() { f.Line("%s\nraise", strings.Join(undo, "\n")) })
}

// ctypesUndo gives back what the call has made. After a failure its outputs are all zero.
func ctypesUndo(call *model.Func) []string {
	if free, ok := frees[call.C]; ok {
		return []string{fmt.Sprintf("_library.free(%q, c_%s, c_%s%s)", free.call, call.Receiver.C, call.Outputs()[0].C, free.after)}
	}
	return emit.Map(ownedOutputs(call), func(v *model.Value) string {
		if v.Type.Kind == model.Slice {
			return "_library.discard(*c_" + v.C + ")"
		}
		return "_library.discard(c_" + v.C + ".value)"
	})
}

// ctypesArgument writes the conversion of a parameter, and returns its C arguments. A callback is
// registered among the arguments, when nothing else can fail.
func (f file) ctypesArgument(v *model.Value, name string, borrows *[]string) string {
	local := "c_" + v.C
	switch t := v.Type; {
	case t.IsBytes():
		*borrows = append(*borrows, fmt.Sprintf("cv.borrow(%s, %q, writable=%s) as %s", name, name, boolean(v.Out), local))
		return "*" + local
	case t.Kind == model.CallbackKind:
		return fmt.Sprintf("*cv.to_callback(%s, %q, _%s)", name, name, t.Callback.Name.Upper())
	case isCount(v):
		f.Line("%s = (%s * cv.to_length(%s, %q))()", local, ctype(*t.Elem), name, name)
		return fmt.Sprintf("%[1]s, ct.c_size_t(len(%[1]s))", local)
	case t.Kind == model.Slice:
		f.Line("%s = cv.to_array(%s, %q, %s, %s)", local, name, name, ctype(*t.Elem), toFunc(*t.Elem))
		return fmt.Sprintf("%[1]s, ct.c_size_t(len(%[1]s))", local)
	}
	f.Line("%s = %s", local, toC(v.Type, name, name))
	if v.Type.Kind == model.StructKind && v.Type.Struct.Layout == model.Options {
		return "ct.byref(" + local + ")"
	}
	return local
}

func ctypesOutput(v *model.Value) string {
	switch local := "c_" + v.C; {
	case v.Type.Kind == model.StructKind:
		return fromC(v.Type, local)
	case v.Type.Kind != model.Slice:
		return fromC(v.Type, local+".value")
	case v.Type.Elem.Kind == model.StructKind:
		return "[" + fromC(*v.Type.Elem, "item") + " for item in " + local + "]"
	default:
		return "list(" + local + ")"
	}
}

func (f file) returning(values []string) {
	if len(values) == 1 {
		f.Line("return %s", values[0])
	} else if len(values) > 1 {
		f.tuple("return ", values)
	}
}

func boolean(b bool) string {
	if b {
		return "True"
	}
	return "False"
}
