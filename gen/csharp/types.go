package csharp

import (
	"slices"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func (f file) types() {
	for _, e := range f.api.Enums {
		f.enum(e, e.Members)
	}
	for _, s := range f.api.Structs {
		f.Line("")
		f.doc(s.Doc)
		if s.Layout == model.Options {
			f.options(s)
		} else {
			f.record(s)
		}
	}
}

func (f file) enum(e *model.Enum, members []*model.Member) {
	f.Line("")
	f.doc(e.Doc)
	f.Line("public enum %s", typeName(e.Name))
	f.braces(func() {
		emit.Apart(f.Writer, members, func(m *model.Member) {
			f.doc(m.Doc)
			f.Line("%s = %d,", m.Short.Pascal(), m.Value)
		})
	})
}

func (f file) options(s *model.Struct) {
	f.Line("public readonly partial record struct %s", typeName(s.Name))
	f.braces(func() {
		for _, field := range s.Fields {
			f.doc(field.Doc)
			f.Line("public %s %s { get; init; }\n", optionalType(field.Type), field.Name.Pascal())
		}
		f.toNative(s)
	})
}

func (f file) record(s *model.Struct) {
	var params []string
	for _, field := range s.Fields {
		t := optionalType(field.Type)
		if s.Layout == model.Result {
			t = publicType(field.Type)
		}
		params = append(params, t+" "+field.Name.Pascal())
		f.element(`<param name="`+field.Name.Pascal()+`">`, field.Doc, "</param>")
	}
	open := "public readonly partial record struct " + typeName(s.Name) + "("
	if !isMirrored(s) {
		f.Line("[StructLayout(LayoutKind.Sequential)]")
		f.List(open, params, "", ");")
		return
	}
	f.List(open, params, "", ")")
	f.braces(func() {
		if s.Layout == model.Plain {
			f.toNative(s)
			f.Line("")
		}
		f.fromNative(s)
	})
}

func stringFields(s *model.Struct) []*model.Field {
	return slices.DeleteFunc(slices.Clone(s.Fields), func(f *model.Field) bool { return f.Type.Kind != model.String })
}

// toNative writes the conversion to C. Only its caller can pin strings, so those are parameters.
func (f file) toNative(s *model.Struct) {
	params := emit.Map(stringFields(s), func(field *model.Field) string { return "byte* " + ident(field.Name) })
	f.List("internal unsafe "+s.C+" ToNative(", params, "", ") => new()")
	f.Line("{")
	f.Indent(func() {
		if s.Layout == model.Options {
			f.Line("StructSize = (nuint)sizeof(%s),", s.C)
		}
		for _, field := range s.Fields {
			value := ident(field.Name)
			if field.Type.Kind != model.String {
				value = lower(field.Type, field.Name.Pascal(), true)
			}
			f.Line("%s = %s,", field.Name.Pascal(), value)
		}
	})
	f.Line("};")
}

func (f file) fromNative(s *model.Struct) {
	params, ownership := s.C+" native", borrowed
	if s.HasHandles() {
		params, ownership = params+", object? source = null", borrowed+", source"
	}
	args := emit.Map(s.Fields, func(field *model.Field) string {
		value := "native." + field.Name.Pascal()
		if isHandle(field.Type) && s.Layout == model.Plain {
			return value + " == 0 ? null : " + raise(field.Type, value, ownership)
		}
		return raise(field.Type, value, ownership)
	})
	f.List("internal static unsafe "+typeName(s.Name)+" FromNative("+params+") => new(", args, "", ");")
}

func (f file) exceptions() {
	status := f.api.Status
	success := &model.Member{Decl: model.Decl{Doc: model.Doc{}.Note("No failure.")}, Short: "Ok"}
	f.enum(status, append([]*model.Member{success}, status.Members...))
	for _, m := range status.Members {
		f.Line("")
		f.doc(m.Doc)
		f.Line("public sealed class %s(string message)", exceptionName(m))
		f.Line("    : GpuException(Code.%s, message);", m.Short.Pascal())
	}
	f.Line("\npublic partial class GpuException")
	f.braces(func() {
		f.Line("internal static GpuException For(Code code, string message) => code switch\n{")
		for _, m := range status.Members {
			f.Line("    Code.%s => new %s(message),", m.Short.Pascal(), exceptionName(m))
		}
		f.Line("    _ => new GpuException(code, message),\n};")
	})
}
