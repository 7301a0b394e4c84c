package python

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func apiFile(api *model.API) emit.File {
	f := newFile(api, "The classes of the API. Those named Base have a subclass that is written by hand.")
	f.Line(`from __future__ import annotations

import dataclasses
import enum
import typing

import gpupool

from . import _calls
from . import _convert as cv
from ._handle import %s
from ._sizes import parse_option
`, bases(api))
	// Finalizers call Discard and the loader calls Quiesce.
	functions := slices.DeleteFunc(slices.Clone(api.Functions), func(call *model.Func) bool {
		return !call.Fallible || constructed(call) != nil
	})
	records := slices.DeleteFunc(slices.Clone(api.Structs), func(s *model.Struct) bool { return s.Layout == model.Options })

	public := slices.Concat(emit.Map(functions, methodName),
		emit.Map(api.Enums, func(e *model.Enum) string { return string(e.Name) }),
		emit.Map(records, func(s *model.Struct) string { return string(s.Name) }))
	for _, h := range api.Handles {
		if className(h) == string(h.Name) {
			public = append(public, className(h))
		}
	}
	f.all(public)

	for _, e := range api.Enums {
		f.enum(e)
	}
	for _, s := range records {
		f.record(s)
	}
	for _, h := range api.Handles {
		f.class(h)
	}
	for _, call := range functions {
		f.Line("\n")
		f.method(call)
	}
	return f.File("python/gpupool/_api.py")
}

func (f file) enum(e *model.Enum) {
	f.Line("\n\nclass %s(enum.StrEnum):", e.Name)
	f.Indent(func() {
		f.docstring(e.Doc)
		f.Line("")
		for _, m := range e.Members {
			f.Line("%s = %q", m.Short.Upper(), m.Short.Snake())
			f.docstring(m.Doc)
		}
	})
	f.Line("\n")
	numbers := emit.Map(e.Members, func(m *model.Member) string {
		return fmt.Sprintf("%s.%s: %d", e.Name, m.Short.Upper(), m.Value)
	})
	f.List("_"+e.Name.Upper()+" = cv.Numbering({", numbers, ",", "})")
}

func (f file) record(s *model.Struct) {
	// Plain structs are made on hot paths, and a frozen class is three times slower to make.
	f.Line("\n\n@dataclasses.dataclass(frozen=%s, slots=True)\nclass %s:", boolean(s.Layout != model.Plain), s.Name)
	f.Indent(func() {
		f.docstring(s.Doc)
		f.Line("")
		for _, field := range s.Fields {
			f.Line("%s: %s", ident(field.Name), fieldType(field))
			f.docstring(field.Doc)
		}
		if carries(f.api.Calls(), publicOutputs, s) {
			f.liftMethod(s)
		}
		if taken(f.api, s) {
			f.Line("\ndef _lower(self) -> cv.Fields:")
			f.Indent(func() {
				f.tuple("return ", emit.Map(s.Fields, func(field *model.Field) string {
					return lower(field.Type, "self."+ident(field.Name), ident(field.Name))
				}))
			})
		}
	})
}

func (f file) liftMethod(s *model.Struct) {
	origin := ""
	if s.HasHandles() {
		origin = ", origin: object = None"
	}
	f.Line("\n@classmethod\ndef _lift(cls, fields: cv.Fields%s) -> typing.Self:", origin)
	var lifted []string
	for i, field := range s.Fields {
		value := fmt.Sprintf("fields[%d]", i)
		if field.Type.Kind == model.HandleKind {
			lifted = append(lifted, fmt.Sprintf("gpupool.%s._find(%s, origin) if %[2]s else None", field.Type.Go, value))
		} else {
			lifted = append(lifted, raise(field.Type, value, ""))
		}
	}
	f.Indent(func() { f.List("return cls(", lifted, ",", ")") })
}

func fieldType(field *model.Field) string {
	if field.Type.Kind == model.HandleKind {
		return hint(field.Type, false) + " | None"
	}
	return hint(field.Type, false)
}

func base(h *model.Handle) string {
	if h.Destructor == nil {
		return "Handle"
	}
	return "Owner"
}

func bases(api *model.API) string {
	return strings.Join(slices.Compact(slices.Sorted(slices.Values(emit.Map(api.Handles, base)))), ", ")
}

func (f file) class(h *model.Handle) {
	f.Line("\n\nclass %s(%s):", className(h), base(h))
	f.Indent(func() {
		doc := h.Doc
		if h.HoldsCallback {
			doc = doc.Note("Dropping the object does not end it.")
		}
		f.docstring(doc.Note(lifetime(h)))
		if h.Constructor != nil {
			f.Line("")
			f.method(h.Constructor)
		}
		for _, call := range h.Methods {
			f.Line("")
			f.method(call)
		}
		if h.Destructor != nil {
			f.Line("\ndef __exit__(self, *exception: object) -> None:")
			f.Indent(func() { f.exit(h.Destructor) })
		}
	})
}

// exit ends a with block. An exception's traceback often holds a view, which must not hide it.
func (f file) exit(destructor *model.Func) {
	if !revokes(destructor) {
		f.Line("self.%s()", methodName(destructor))
		return
	}
	f.Line(`try:
    self.%s()
except BufferError:
    if not (self._views and exception and exception[0]):
        raise
    self._views.take_over(self)`, methodName(destructor))
}

func lifetime(h *model.Handle) string {
	if h.Destructor == nil {
		return "It needs no closing."
	}
	return "A `with` block ends in `" + methodName(h.Destructor) + "`."
}

// hint annotates a value of the public API.
func hint(t model.Type, input bool) string {
	switch t.Kind {
	case model.Duration:
		return "float | None"
	case model.Status:
		return "gpupool.Error | None"
	case model.AnyHandle:
		if input {
			return "cv.HasHandle"
		}
	case model.HandleKind:
		return "gpupool." + t.Go
	case model.StructKind:
		return t.Go
	case model.EnumKind:
		if input {
			return t.Go + " | str"
		}
		return t.Go
	case model.CallbackKind:
		params := emit.Map(t.Callback.Params, func(v *model.Value) string { return hint(v.Type, false) })
		return "cv.Callable[[" + strings.Join(params, ", ") + "], object]"
	case model.Slice:
		if !t.IsBytes() && input {
			return "cv.Sequence[" + hint(*t.Elem, true) + "]"
		} else if !t.IsBytes() {
			return "list[" + hint(*t.Elem, false) + "]"
		}
	}
	return plainType(t, input)
}

// lower turns a public value into an argument of a low-level call.
func lower(t model.Type, value, name string) string {
	switch t.Kind {
	case model.Duration:
		return "cv.nanoseconds(" + value + ")"
	case model.EnumKind:
		return fmt.Sprintf("_%s.number(%s, %q)", t.Enum.Name.Upper(), value, name)
	case model.StructKind:
		return t.Go + "._lower(" + value + ")"
	case model.Slice:
		return each(lower(*t.Elem, "item", name), value)
	default:
		return value
	}
}

// raise turns a result of a low-level call into a public value. ownership is more arguments of _adopt.
func raise(t model.Type, value, ownership string) string {
	switch t.Kind {
	case model.Duration:
		return "cv.seconds(" + value + ")"
	case model.EnumKind:
		return "_" + t.Enum.Name.Upper() + ".member(" + value + ")"
	case model.StructKind:
		return t.Go + "._lift(" + value + ")"
	case model.HandleKind:
		return "gpupool." + t.Go + "._adopt(" + value + ownership + ")"
	case model.Slice:
		return each(raise(*t.Elem, "item", ownership), value)
	default:
		return value
	}
}

func each(expression, items string) string {
	if expression == "item" {
		return items
	}
	return "[" + expression + " for item in " + items + "]"
}
