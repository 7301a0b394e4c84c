package csharp

import (
	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

const destroyType = "delegate* unmanaged<nint, void>"

func (f file) native() {
	f.Line("\ninternal static unsafe partial class Native")
	f.braces(func() {
		f.Line("internal const uint AbiVersion = %d;\n", model.ABIVersion)
		symbols := emit.Map(f.api.Calls(), func(call *model.Func) string { return "nameof(" + call.C + ")" })
		f.Line("internal static string[] Symbols =>")
		f.List("[", symbols, ",", "];")
		for _, call := range f.api.Calls() {
			result := "void"
			if call.Fallible {
				result = "Code"
			}
			f.Line("\n[LibraryImport(Loader.Name)]")
			f.List("internal static partial "+result+" "+call.C+"(", emit.Map(call.CParams, nativeParam), "", ");")
		}
	})
	for _, s := range f.api.Structs {
		if isMirrored(s) {
			f.mirror(s)
		}
	}
}

func nativeParam(p model.CParam) string {
	t := nativeType(p.Value.Type)
	switch p.Role {
	case model.ByValue:
		if p.Value.Type.Kind == model.Bool {
			t = "[MarshalAs(UnmanagedType.U1)] " + t
		}
	case model.SliceLen:
		t = "nuint"
	case model.UserData:
		t = "nint"
	case model.DestroyParam:
		t = destroyType
	case model.OptionsPtr, model.ResultPtr, model.SliceData:
		t += "*"
	}
	return t + " " + ident(model.Name(p.Name))
}

func (f file) mirror(s *model.Struct) {
	f.Line("\n[StructLayout(LayoutKind.Sequential)]\ninternal unsafe struct %s", s.C)
	f.braces(func() {
		if s.Layout != model.Plain {
			f.Line("public nuint StructSize;")
		}
		for _, field := range s.Fields {
			if field.Type.Kind == model.Text {
				f.Line("public fixed byte %s[%d];", field.Name.Pascal(), model.TextBytes)
			} else {
				f.Line("public %s %s;", nativeType(field.Type), field.Name.Pascal())
			}
		}
	})
}

func (f file) callbacks() {
	for _, c := range f.api.Callbacks {
		params := emit.Map(c.Params, func(v *model.Value) string { return paramType(v) + " " + ident(v.Name) })
		f.Line("")
		f.doc(c.Doc.Note("An exception that it throws goes to the event Gpu.CallbackFailed."))
		f.List("public delegate void "+typeName(c.Name)+"(", params, "", ");")
	}
	f.Line("\ninternal static partial class Callbacks")
	f.braces(func() { emit.Apart(f.Writer, f.api.Callbacks, f.trampoline) })
}

func (f file) trampoline(c *model.Callback) {
	params, args := []string{"nint userData"}, []string{}
	for _, v := range c.Params {
		params = append(params, nativeType(v.Type)+" "+ident(v.Name))
		args = append(args, raise(v.Type, ident(v.Name), borrowed))
	}
	f.Line("[UnmanagedCallersOnly]")
	f.List("internal static void Run"+typeName(c.Name)+"(", params, "", ")")
	f.braces(func() {
		f.Line("try")
		f.braces(func() { f.List("Target<"+typeName(c.Name)+">(userData)(", args, "", ");") })
		f.Line("catch (Exception exception)")
		f.braces(func() { f.Line("Gpu.ReportCallbackFailure(exception);") })
	})
}
