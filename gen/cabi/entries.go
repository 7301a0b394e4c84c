package cabi

import (
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// Entries emits the public C functions, which decide whether a call may enter Go, and the
// trampolines by which Go runs callbacks.
func Entries(api *model.API) ([]emit.File, error) {
	w := &emit.Writer{Tab: "  "}
	w.Line("// %s\n\n#include \"watch.h\"", emit.Banner)
	for _, f := range api.Calls() {
		entry(w, f)
	}
	for _, c := range api.Callbacks {
		args := emit.Map(c.Params, func(v *model.Value) string { return v.C })
		w.Line("")
		w.List("HIDDEN void "+trampolineName(c)+"(", append([]string{c.C + " fn"}, callbackParams(c)...), "", ") {")
		w.Line("  CALL_OUT(%t, fn(%s));\n}", c.InStream, strings.Join(append([]string{"user_data"}, args...), ", "))
	}
	return []emit.File{w.File("capi/entries.gen.c")}, nil
}

func entry(w *emit.Writer, f *model.Func) {
	w.Line("")
	hidden := emit.Map(f.CParams, func(p model.CParam) string { return wireOf(p).c })
	w.List("HIDDEN "+returnType(f)+" "+exportName(f)+"(", orVoid(hidden), "", ");")
	w.List("PUBLIC "+returnType(f)+" "+f.C+"(", params(f), "", ") {")
	w.Indent(func() {
		args := emit.Map(f.CParams, argument)
		if !f.Fallible {
			w.Line("if (gp_forked) return;")
			w.List("CALL_GO("+exportName(f)+"(", args, "", "));")
			return
		}
		refusal(w, f)
		w.Line("gpupool_status status;")
		w.List("CALL_GO(status = "+exportName(f)+"(", args, "", "));")
		w.Line("return status;")
	})
	w.Line("}")
}

func argument(p model.CParam) string {
	switch {
	case p.Value.Vouched && p.Value.Type.Kind == model.Uintptr:
		lasting := "false"
		if p.Value.Lasting != nil {
			lasting = p.Value.Lasting.C
		}
		return "gp_vouch_foreign(" + p.Name + ", " + lasting + ")"
	case p.Value.Vouched:
		return "gp_vouch(" + wireOf(p).cast + p.Name + ")"
	}
	return wireOf(p).cast + p.Name
}

// refusal writes what the call does in a forked child or inside a host function.
func refusal(w *emit.Writer, f *model.Func) {
	if f.Queued {
		w.Line("if (gp_forked || gp_leave((uintptr_t)%s, %s)) return GPUPOOL_OK;", f.Receiver.C, f.Params[0].C)
		return
	}
	var steps []string
	for _, p := range f.CParams {
		if p.Role == model.DestroyParam {
			steps = append(steps, "if ("+p.Name+") "+p.Name+"("+p.Value.C+"_data);")
		}
	}
	switch {
	case f.Destructor:
		steps = append(steps, "gpupool_discard("+f.Receiver.C+");", "return GPUPOOL_OK;")
	case f.Frees:
		steps = append(steps, "return gp_forked ? GPUPOOL_OK : gp_refuse(__func__);")
	default:
		steps = append(steps, "return gp_refuse(__func__);")
	}
	if len(steps) == 1 {
		w.Line("if (gp_barred()) %s", steps[0])
	} else {
		w.Line("if (gp_barred()) {\n  %s\n}", strings.Join(steps, "\n  "))
	}
}

func exportName(f *model.Func) string { return "go_" + strings.TrimPrefix(f.C, model.Prefix) }

func trampolineName(c *model.Callback) string { return "gp_run_" + c.Name.Snake() }

// A wire is how a parameter travels from an entry point to its Go export: as a number or an untyped
// pointer. Go must not see a handle as the pointer that the header makes it.
type wire struct {
	c, golang string
	cast      string // turns the public parameter into it
}

var scalarWires = map[model.Kind]wire{
	model.Bool: {"bool", "bool", ""}, model.Byte: {"uint8_t", "uint8", ""},
	model.Int32: {"int32_t", "int32", ""}, model.EnumKind: {"int32_t", "int32", ""},
	model.Int64: {"int64_t", "int64", ""}, model.Duration: {"int64_t", "int64", ""},
	model.Uint32: {"uint32_t", "uint32", ""}, model.Status: {"int32_t", "int32", ""},
	model.Uint64: {"uint64_t", "uint64", ""}, model.Ptr: {"uint64_t", "uint64", ""},
	model.Uintptr: {"uintptr_t", "uintptr", ""}, model.Float64: {"double", "float64", ""},
	model.AnyHandle:  {"uint64_t", "uint64", "(uintptr_t)"},
	model.HandleKind: {"uint64_t", "uint64", "(uintptr_t)"},
}

func wireOf(p model.CParam) wire {
	switch t := p.Value.Type; {
	case p.Role == model.SliceLen:
		return wire{"size_t", "uintptr", ""}
	case p.Role == model.UserData || p.Role == model.DestroyParam || t.Kind == model.CallbackKind:
		return wire{"uintptr_t", "uintptr", "(uintptr_t)"} // user data need not be an address
	case p.Role == model.ByValue && t.IsScalar():
		return scalarWires[t.Kind]
	case p.Role == model.ByValue && t.Kind == model.StructKind:
		return wire{"const void *", "", "&"}
	default:
		return wire{"const void *", "", ""}
	}
}
