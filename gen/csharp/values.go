package csharp

import (
	"slices"

	"github.com/gpupool/gpupool/gen/model"
)

// The kinds that need no conversion.
var primitives = map[model.Kind]string{
	model.Bool: "bool", model.Byte: "byte", model.Int32: "int", model.Int64: "long",
	model.Uint32: "uint", model.Uint64: "ulong", model.Uintptr: "nint", model.Float64: "double",
	model.Ptr: "ulong",
}

// publicType spells a type as users see it, without nullability. A slice needs [paramType].
func publicType(t model.Type) string {
	switch t.Kind {
	case model.Duration:
		return "TimeSpan"
	case model.String, model.OwnedString, model.Text:
		return "string"
	case model.AnyHandle:
		return "GpuObject"
	case model.Status:
		return "GpuException?"
	case model.HandleKind, model.EnumKind, model.StructKind, model.CallbackKind:
		return typeName(model.Name(t.Go))
	default:
		return primitives[t.Kind]
	}
}

func optionalType(t model.Type) string {
	if isReference(t) {
		return publicType(t) + "?"
	}
	return publicType(t)
}

func paramType(v *model.Value) string {
	switch {
	case v.Type.Kind == model.Slice:
		return spanOf(v, publicType(*v.Type.Elem))
	case v.Optional:
		return optionalType(v.Type)
	default:
		return publicType(v.Type)
	}
}

func spanOf(v *model.Value, element string) string {
	if v.Out {
		return "Span<" + element + ">"
	}
	return "ReadOnlySpan<" + element + ">"
}

// nativeType spells a type as it crosses the boundary. For a slice that is the type pointed to.
func nativeType(t model.Type) string {
	switch {
	case t.IsBytes():
		return "void"
	case t.Kind == model.Slice:
		return nativeType(*t.Elem)
	case isHandle(t):
		return "ulong"
	case t.Kind == model.Duration:
		return "long"
	case t.Kind == model.String || t.Kind == model.OwnedString:
		return "byte*"
	case t.Kind == model.Status:
		return "Code"
	case t.Kind == model.CallbackKind:
		pointer := "delegate* unmanaged<nint, "
		for _, v := range t.Callback.Params {
			pointer += nativeType(v.Type) + ", "
		}
		return pointer + "void>"
	case t.Kind == model.StructKind && isMirrored(t.Struct):
		return t.Struct.C
	default:
		return publicType(t)
	}
}

func isHandle(t model.Type) bool { return t.Kind == model.HandleKind || t.Kind == model.AnyHandle }

func isReference(t model.Type) bool {
	return isHandle(t) || t.Kind == model.String || t.Kind == model.CallbackKind
}

// isBlittable reports whether the public type has the bytes that C expects.
func isBlittable(t model.Type) bool {
	return primitives[t.Kind] != "" || t.Kind == model.EnumKind || t.Kind == model.StructKind && !isMirrored(t.Struct)
}

// isMirrored reports whether a struct needs a native twin.
func isMirrored(s *model.Struct) bool {
	return s.Layout != model.Plain || slices.ContainsFunc(s.Fields, func(f *model.Field) bool { return !isBlittable(f.Type) })
}

// lower converts a public scalar or plain struct to its native form.
func lower(t model.Type, value string, optional bool) string {
	switch {
	case isBlittable(t):
		return value
	case isHandle(t) && optional:
		return value + "?.NativeHandle ?? 0"
	case isHandle(t):
		return value + ".NativeHandle"
	case t.Kind == model.Duration:
		return "Marshalling.ToNanoseconds(" + value + ")"
	default:
		return value + ".ToNative()"
	}
}

// raise converts a native value to its public form. Ownership is the rest of a handle's arguments.
func raise(t model.Type, value, ownership string) string {
	switch {
	case isBlittable(t):
		return value
	case isHandle(t):
		return "new " + publicType(t) + "(" + value + ", " + ownership + ")"
	case t.Kind == model.Duration:
		return "Marshalling.FromNanoseconds(" + value + ")"
	case t.Kind == model.OwnedString:
		return "Marshalling.TakeString(" + value + ")"
	case t.Kind == model.Text:
		return "Marshalling.ReadString(" + value + ")"
	case t.Kind == model.Status:
		return "Status.ToException(" + value + ")"
	default:
		return "GpuPool." + publicType(t) + ".FromNative(" + value + ")" // a method may have the type's name
	}
}

const borrowed = "owned: false"

// keepAlive returns the statements that keep the handles in a value from being finalized.
func keepAlive(t model.Type, value string) (statements []string) {
	if isHandle(t) {
		return []string{"GC.KeepAlive(" + value + ");"}
	}
	if t.Kind == model.StructKind {
		for _, field := range t.Struct.Fields {
			statements = append(statements, keepAlive(field.Type, value+"."+field.Name.Pascal())...)
		}
	}
	return statements
}
