package cabi

import (
	"bytes"
	"fmt"
	"go/types"
	"slices"
	"strings"

	"github.com/dave/jennifer/jen"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// Exports emits the Go side of each call: it checks what C passed, calls core and stores the results.
func Exports(api *model.API) ([]emit.File, error) {
	e := exports{jen.NewFile("main"), api.ImportPath}
	e.HeaderComment(emit.Banner)
	e.ImportName(api.ImportPath, "core")
	preamble := []string{"#include <stdbool.h>", "#include <stdint.h>"}
	for _, c := range api.Callbacks {
		params := emit.Map(c.Params, func(v *model.Value) string { return ", " + scalarWires[v.Type.Kind].c })
		preamble = append(preamble,
			fmt.Sprintf("void %s(uintptr_t, uintptr_t%s);", trampolineName(c), strings.Join(params, "")))
	}
	e.CgoPreamble(strings.Join(preamble, "\n"))

	if slices.ContainsFunc(api.Handles, func(h *model.Handle) bool { return h.Vouched }) {
		e.Func().Id("init").Params().Block(jen.Id("useWatches").Call(jen.Qual(e.core, "ShareWatches").Call()))
	}
	for _, s := range api.Structs {
		if s.Layout != model.Plain {
			e.mirror(s)
		}
	}
	for _, c := range api.Callbacks {
		e.adapter(c)
	}
	for _, f := range api.Calls() {
		e.export(f)
	}
	var text bytes.Buffer
	if err := e.Render(&text); err != nil {
		return nil, err
	}
	return []emit.File{{Path: "capi/exports.gen.go", Content: text.Bytes()}}, nil
}

type exports struct {
	*jen.File
	core string
}

func (e exports) goType(t model.Type) *jen.Statement {
	switch {
	case t.Kind == model.Duration:
		return jen.Qual("time", t.Go)
	case types.Universe.Lookup(t.Go) != nil:
		return jen.Id(t.Go)
	default:
		return jen.Qual(e.core, t.Go)
	}
}

// cLayout returns the Go type that has the bytes of t in C.
func (e exports) cLayout(t model.Type) *jen.Statement {
	switch {
	case t.Kind == model.Text:
		return jen.Index(jen.Lit(model.TextBytes)).Byte()
	case t.Kind == model.String || t.Kind == model.OwnedString:
		return unsafePointer()
	case t.Kind == model.StructKind && t.Struct.Layout != model.Plain:
		return jen.Id("c" + t.Go)
	default:
		return e.goType(t)
	}
}

func unsafePointer() *jen.Statement { return jen.Qual("unsafe", "Pointer") }

// mirror declares the C layout of a struct that begins with its size, and converts it.
func (e exports) mirror(s *model.Struct) {
	name, inCore := "c"+string(s.Name), jen.Qual(e.core, string(s.Name))
	e.Type().Id(name).StructFunc(func(g *jen.Group) {
		g.Id("_").Uintptr()
		for _, f := range s.Fields {
			g.Id(string(f.Name)).Add(e.cLayout(f.Type))
		}
	}).Line()

	method := e.Func().Params(jen.Id("c").Op("*").Id(name))
	if s.Layout == model.Options {
		fields := jen.Dict{}
		for _, f := range s.Fields {
			value := jen.Id("c").Dot(string(f.Name))
			if f.Type.Kind == model.String {
				value = jen.Id("goString").Call(value)
			}
			fields[jen.Id(string(f.Name))] = value
		}
		method.Id("get").Params().Add(inCore).Block(jen.Return(inCore.Clone().Values(fields))).Line()
		return
	}
	method.Id("set").Params(jen.Id("v").Op("*").Add(inCore)).BlockFunc(func(g *jen.Group) {
		for _, f := range s.Fields {
			to, from := jen.Id("c").Dot(string(f.Name)), jen.Id("v").Dot(string(f.Name))
			if f.Type.Kind == model.Text {
				g.Id("setText").Call(to.Index(jen.Op(":")), from)
			} else {
				g.Add(to).Op("=").Add(from)
			}
		}
	}).Line()
}

// adapter declares the method that turns a C callback into one of core's function types.
func (e exports) adapter(c *model.Callback) {
	var params []jen.Code
	args := []jen.Code{
		jen.Qual("C", "uintptr_t").Call(jen.Id("c").Dot("fn")),
		jen.Qual("C", "uintptr_t").Call(jen.Id("c").Dot("data")),
	}
	for _, p := range c.Params {
		params = append(params, local(p.C).Add(e.goType(p.Type)))
		arg := local(p.C)
		if p.Type.Kind == model.Status {
			arg = jen.Id("statusOf").Call(arg)
		}
		args = append(args, jen.Qual("C", scalarWires[p.Type.Kind].c).Call(arg))
	}
	run := jen.Id("c").Dot("run").Call(jen.Func().Params().Block(jen.Qual("C", trampolineName(c)).Call(args...)))
	e.Func().Params(jen.Id("c").Op("*").Id("callback")).Id("as"+string(c.Name)).Params().
		Qual(e.core, string(c.Name)).Block(
		jen.If(jen.Id("c").Dot("fn").Op("==").Lit(0)).Block(jen.Return(jen.Nil())),
		jen.Return(jen.Func().Params(params...).Block(run)),
	).Line()
}

// local names a parameter so that it hides nothing of Go's or of package capi.
func local(c string) *jen.Statement { return jen.Id("p" + model.Name(c).Pascal()) }

// converted names the Go value made from a parameter.
func converted(v *model.Value) *jen.Statement { return jen.Id("v" + model.Name(v.C).Pascal()) }

func (e exports) export(f *model.Func) {
	e.Comment("//export " + exportName(f))
	signature := e.Func().Id(exportName(f)).ParamsFunc(func(g *jen.Group) {
		for _, p := range f.CParams {
			if golang := wireOf(p).golang; golang != "" {
				g.Add(local(p.Name)).Id(golang)
			} else {
				g.Add(local(p.Name), unsafePointer())
			}
		}
	})
	if f.Fallible {
		signature.Params(jen.Id("status").Int32())
	}
	signature.BlockFunc(func(g *jen.Group) { e.body(g, f) }).Line()
}

func (e exports) body(g *jen.Group, f *model.Func) {
	// A callback comes first, so that its user data is destroyed whichever way the call fails.
	for _, p := range f.Params {
		if c := p.Type.Callback; c != nil {
			g.Add(converted(p)).Op(":=").Id("newCallback").Call(
				local(p.C), local(p.C+"_data"), local(p.C+"_destroy"), jen.Lit(c.Once), jen.Lit(c.InStream))
			g.Defer().Add(converted(p)).Dot("endIfUnused").Call(jen.Op("&").Id("status"))
		}
	}
	status := jen.Nil()
	if f.Fallible {
		status = jen.Op("&").Id("status")
	}
	g.Defer().Id("catch").Call(status)

	var args, results []jen.Code
	for _, p := range f.Params {
		args = append(args, e.argument(g, p))
	}
	for _, r := range f.Results {
		if r.Type.Kind == model.StructKind && r.Type.Struct.Layout == model.Result {
			checked(g, "checkSize", local(r.C), jen.Lit(r.C))
		} else {
			required(g, r, jen.Nil())
		}
		results = append(results, converted(r))
	}

	call := jen.Qual(e.core, string(f.Name)).Call(args...)
	if f.Receiver != nil {
		call = e.goType(f.Receiver.Type).Call(local(f.Receiver.C)).Dot(string(f.Name)).Call(args...)
	}
	if !f.Fallible {
		if f.Name == "Quiesce" {
			g.Id("stopCallbacks").Call()
		}
		g.Add(call)
		return
	}
	if f.Destructor && f.Owner.HoldsCallback {
		g.Defer().Id("endCallbackOf").Call(local(f.Receiver.C))
	}
	if len(results) == 0 {
		g.Return(jen.Id("statusOf").Call(call))
		return
	}
	g.List(append(results, jen.Err())...).Op(":=").Add(call)
	g.If(jen.Err().Op("!=").Nil()).Block(jen.Return(jen.Id("fail").Call(jen.Err())))
	e.afterSuccess(g, f, args)
	for _, r := range f.Results {
		e.store(g, r)
	}
	g.Return(jen.Lit(0))
}

// argument checks a parameter, and returns it as core wants it.
func (e exports) argument(g *jen.Group, p *model.Value) jen.Code {
	switch t := p.Type; {
	case t.Kind == model.String:
		required(g, p, jen.Nil())
		return jen.Id("goString").Call(local(p.C))
	case t.Kind == model.CallbackKind:
		required(g, p, jen.Lit(0))
		return converted(p).Dot("as" + t.Go).Call()
	case t.Kind == model.Slice:
		g.Var().Add(converted(p)).Index().Add(e.goType(*t.Elem))
		checked(g, "viewSlice", jen.Op("&").Add(converted(p)), local(p.C), local(p.C+"_len"), jen.Lit(p.C))
		return converted(p)
	case t.Kind == model.StructKind && t.Struct.Layout == model.Options:
		g.Var().Add(converted(p), e.cLayout(t))
		checked(g, "readOptions", jen.Op("&").Add(converted(p)), local(p.C), jen.Lit(p.C))
		return converted(p).Dot("get").Call()
	case t.Kind == model.StructKind:
		return e.pointee(p)
	case t.Go == scalarWires[t.Kind].golang:
		return local(p.C)
	default:
		return e.goType(t).Call(local(p.C))
	}
}

func (e exports) afterSuccess(g *jen.Group, f *model.Func, args []jen.Code) {
	var device jen.Code = jen.Lit("")
	for i, p := range f.Params {
		if p.Type.Kind == model.String && i == 0 {
			device = args[i]
		}
		if c := p.Type.Callback; c != nil && !c.Once {
			g.Add(converted(p)).Dot("endWith").Call(jen.Uint64().Call(converted(f.Results[0])))
		}
	}
	if f.Opens {
		g.Id("quiesceAtExit").Call(device)
	}
}

func (e exports) store(g *jen.Group, r *model.Value) {
	switch t := r.Type; {
	case t.Kind == model.OwnedString:
		g.Add(e.pointee(r)).Op("=").Id("cString").Call(converted(r))
	case t.Kind == model.StructKind && t.Struct.Layout == model.Result:
		mirror := jen.Id("c" + model.Name(r.C).Pascal())
		g.Var().Add(mirror, e.cLayout(t))
		g.Add(mirror).Dot("set").Call(jen.Op("&").Add(converted(r)))
		g.Id("writeResult").Call(local(r.C), jen.Op("&").Add(mirror))
	default:
		g.Add(e.pointee(r)).Op("=").Add(converted(r))
	}
}

func (e exports) pointee(v *model.Value) *jen.Statement {
	return jen.Op("*").Parens(jen.Op("*").Add(e.cLayout(v.Type))).Call(local(v.C))
}

func required(g *jen.Group, v *model.Value, null jen.Code) {
	if !v.Optional {
		g.If(local(v.C).Op("==").Add(null)).Block(jen.Return(jen.Id("fail").Call(jen.Id("isNull").Call(jen.Lit(v.C)))))
	}
}

func checked(g *jen.Group, check string, args ...jen.Code) {
	g.If(jen.Err().Op(":=").Id(check).Call(args...), jen.Err().Op("!=").Nil()).
		Block(jen.Return(jen.Id("fail").Call(jen.Err())))
}
