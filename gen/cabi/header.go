// Package cabi emits the C ABI: the header, the C entry points and the Go exports behind them.
package cabi

import (
	_ "embed"
	"fmt"
	"math"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

//go:embed preamble.h.txt
var preamble string

// Header emits include/gpupool.h.
func Header(api *model.API) ([]emit.File, error) {
	h := header{&emit.Writer{Tab: "  "}}
	h.Line("/* %s */\n", emit.Banner)
	h.Line(strings.TrimSpace(preamble), model.ABIVersion, model.TextBytes)

	h.section("Types")
	h.enum(api.Status, "GPUPOOL_OK = 0,")
	for _, e := range api.Enums {
		h.enum(e)
	}
	for _, handle := range api.Handles {
		h.Line("")
		h.doc(handle.Doc)
		h.Line("typedef struct %[1]s_opaque *%[1]s;", handle.C)
	}
	for _, s := range api.Structs {
		h.structure(s)
	}
	for _, c := range api.Callbacks {
		h.Line("")
		h.doc(c.Doc)
		h.List("typedef void (*"+c.C+")(", callbackParams(c), "", ");")
	}

	h.section("Functions")
	for _, f := range api.Functions {
		h.call(f)
	}
	for _, handle := range api.Handles {
		h.section(string(handle.Name))
		for _, f := range handle.Methods {
			h.call(f)
		}
	}
	h.Line("\n#ifdef __cplusplus\n}\n#endif\n\n#endif /* GPUPOOL_H */")
	return []emit.File{h.File("include/gpupool.h")}, nil
}

type header struct{ *emit.Writer }

func (h header) section(title string) {
	h.Line("\n/* ---- %s %s */", title, strings.Repeat("-", emit.Width-len(title)-12))
}

func cName(ref *model.Ref) string { return ref.C }

func (h header) doc(doc model.Doc) {
	lines := doc.Lines(h.Room()-len("/*  */"), cName)
	lines = emit.Map(lines, strings.NewReplacer("*/", "* /", "/*", "/ *").Replace)
	switch len(lines) {
	case 0:
	case 1:
		h.Line("/* %s */", lines[0])
	default:
		h.Line("/* %s", lines[0])
		for _, line := range lines[1:] {
			h.Line("%s", strings.TrimRight(" * "+line, " "))
		}
		h.Line(" */")
	}
}

func (h header) enum(e *model.Enum, first ...string) {
	h.Line("")
	h.doc(e.Doc)
	h.Line("typedef int32_t %s;\nenum {", e.C)
	h.Indent(func() {
		for _, line := range first {
			h.Line("%s", line)
		}
		for _, m := range e.Members {
			h.doc(m.Doc)
			h.Line("%s = %d,", m.C, m.Value)
		}
	})
	h.Line("};")
}

func (h header) structure(s *model.Struct) {
	h.Line("")
	h.doc(s.Doc)
	h.Line("typedef struct %s {", s.C)
	h.Indent(func() {
		if s.Layout != model.Plain {
			h.Line("size_t struct_size; /* set this to sizeof(%s) */", s.C)
		}
		for _, f := range s.Fields {
			h.doc(f.Doc)
			if f.Type.Kind == model.Text {
				h.Line("char %s[GPUPOOL_TEXT_BYTES];", f.C)
			} else {
				h.Line("%s;", model.Declare(f.Type.C(), f.C))
			}
		}
	})
	h.Line("} %s;", s.C)
}

func (h header) call(f *model.Func) {
	h.Line("")
	h.doc(f.Doc.Note(strings.Join(contract(f), " ")))
	h.List(returnType(f)+" "+f.C+"(", params(f), "", ");")
}

// contract states what a caller must know beyond the doc comment: blocking, ownership and NULL.
func contract(f *model.Func) []string {
	var notes []string
	note := func(format string, args ...any) { notes = append(notes, fmt.Sprintf(format, args...)) }
	if f.Blocking {
		note("May block.")
	} else if !strings.Contains(strings.Join(f.Doc.Lines(math.MaxInt, cName), " "), "blocks only when") {
		note("Does not block.")
	}
	if f.Destructor {
		note("Ends %s.", f.Receiver.C)
	}
	for _, v := range f.Inputs() {
		if v.Consumed {
			note("On success, ends %s.", v.C)
		}
		if v.Optional && (!v.Type.IsScalar() || v.Type.Kind == model.HandleKind) {
			note("%s may be NULL.", v.C)
		}
		if v.SameLen != nil {
			note("Fills %s, one for each of %s.", v.C, v.SameLen.C)
		}
		if v.Type.Kind == model.CallbackKind {
			note("Takes %[1]s_data, and hands it to %[1]s_destroy when done.", v.C)
		}
	}
	for _, v := range f.Outputs() {
		what, t := "*"+v.C, v.Type
		if t.Kind == model.Slice {
			what, t = "each of "+v.C, *t.Elem
		}
		switch {
		case t.Kind == model.OwnedString:
			note("The caller owns %s: free it with gpupool_string_free.", what)
		case t.Kind != model.HandleKind:
		case f.Borrowed || t.Handle.Destructor == nil:
			note("The caller borrows %s, and need not end it.", what)
		default:
			note("The caller owns %s: end it with %s.", what, t.Handle.Destructor.C)
		}
	}
	return notes
}

func returnType(f *model.Func) string {
	if f.Fallible {
		return "gpupool_status"
	}
	return "void"
}

func params(f *model.Func) []string {
	return orVoid(emit.Map(f.CParams, func(p model.CParam) string { return model.Declare(p.CType(), p.Name) }))
}

func orVoid(params []string) []string {
	if len(params) == 0 {
		return []string{"void"}
	}
	return params
}

func callbackParams(c *model.Callback) []string {
	rest := emit.Map(c.Params, func(v *model.Value) string { return model.Declare(v.Type.C(), v.C) })
	return append([]string{"void *user_data"}, rest...)
}
