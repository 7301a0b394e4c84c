package rust

import (
	"fmt"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// element returns a slice's element type, and any other type as it is.
func element(t model.Type) model.Type {
	if t.Kind == model.Slice {
		return *t.Elem
	}
	return t
}

func isLayout(t model.Type, layout model.Layout) bool {
	return t.Kind == model.StructKind && t.Struct.Layout == layout
}

// plainFields returns the types in a plain struct, and none for any other type.
func plainFields(t model.Type) (types []model.Type) {
	if isLayout(t, model.Plain) {
		for _, f := range t.Struct.Fields {
			types = append(types, f.Type)
		}
	}
	return types
}

// isSize reports whether the type is Go's int, which the API uses for sizes, counts and indices.
func isSize(t model.Type) bool { return t.Kind == model.Int64 && t.Go == "int" }

// typeName is a type's name in the safe layer.
func typeName(t model.Type) string {
	switch {
	case isSize(t):
		return "usize"
	case t.Kind == model.Ptr:
		return "Ptr"
	case t.Kind == model.AnyHandle:
		return "Handle"
	case t.Kind == model.Status, t.Kind == model.EnumKind && t.Enum.C == model.Prefix+"status":
		return "ErrorKind"
	case t.Kind == model.HandleKind:
		return t.Handle.Name.Pascal()
	case t.Kind == model.EnumKind:
		return t.Enum.Name.Pascal()
	case t.Kind == model.StructKind:
		return t.Struct.Name.Pascal()
	case t.Kind == model.CallbackKind:
		return t.Callback.Name.Pascal()
	default:
		return sysType(t)
	}
}

func handleType(h *model.Handle, lifetime string) string {
	if borrows(h) {
		return h.Name.Pascal() + "<" + lifetime + ">"
	}
	return h.Name.Pascal()
}

// inPlaceType has the same bytes as the C type, so that slices and plain structs cross uncopied.
func inPlaceType(t model.Type) string {
	switch t.Kind {
	case model.HandleKind:
		return "Option<Key<" + handleType(t.Handle, "'static") + ">>"
	case model.AnyHandle:
		return "sys::gpupool_handle"
	default:
		return typeName(t)
	}
}

// valueType is what a converted value is, in either direction. A handle is only named.
func valueType(t model.Type) string {
	switch t.Kind {
	case model.Duration:
		return "Option<std::time::Duration>"
	case model.String:
		return "&str"
	case model.OwnedString, model.Text:
		return "String"
	case model.Status:
		return "Result<()>"
	default:
		return inPlaceType(t)
	}
}

// toC converts a valueType. It may return early; a string must then be kept in a variable.
func toC(t model.Type, value, name string) string {
	switch {
	case isSize(t):
		return fmt.Sprintf("convert::signed(%s, %q)?", value, name)
	case t.Kind == model.String:
		return fmt.Sprintf("convert::c_string(%s, %q)?", value, name)
	case t.Kind == model.Duration:
		return "convert::nanoseconds(" + value + ")"
	case t.Kind == model.EnumKind:
		return value + " as i32"
	case t.Kind == model.HandleKind:
		return "sys::" + t.C() + "(Key::bits(" + value + "))"
	default:
		return value
	}
}

// fromC converts to a valueType.
func fromC(t model.Type, value string) string {
	switch {
	case isSize(t):
		return "convert::size(" + value + ")"
	case t.Kind == model.Duration:
		return "convert::duration(" + value + ")"
	case t.Kind == model.Text:
		return "convert::text(&" + value + ")"
	case t.Kind == model.OwnedString:
		return "unsafe { convert::take_string(library, " + value + ") }"
	case t.Kind == model.Status:
		return "check(" + value + ")"
	case t.Kind == model.HandleKind:
		return "Key::new(" + value + ".0)"
	case t.Kind == model.EnumKind:
		return typeName(t) + "::from_sys(" + value + ")"
	case t.Kind == model.StructKind:
		return typeName(t) + "::from_sys(&" + value + ")"
	default:
		return value
	}
}

// closure is the bound on a callback's closure.
func closure(c *model.Callback) string {
	params := strings.Join(emit.Map(c.Params, func(v *model.Value) string { return valueType(v.Type) }), ", ")
	if c.Once {
		return "FnOnce(" + params + ") + Send + 'static"
	}
	return "Fn(" + params + ") + Send + Sync + 'static"
}
