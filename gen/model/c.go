package model

var cTypes = map[Kind]string{
	Bool: "bool", Byte: "uint8_t", Int32: "int32_t", Int64: "int64_t", Uint32: "uint32_t",
	Uint64: "uint64_t", Uintptr: "uintptr_t", Float64: "double", Duration: "int64_t",
	String: "const char *", OwnedString: "char *", Text: "char",
	Ptr: Prefix + "ptr", AnyHandle: Prefix + "handle", Status: Prefix + "status",
}

// C returns the type as the header spells it. For a slice that is the type pointed to.
func (t Type) C() string {
	switch {
	case t.IsBytes():
		return "void"
	case t.Kind == Slice:
		return t.Elem.C()
	case t.Kind == HandleKind:
		return t.Handle.C
	case t.Kind == EnumKind:
		return t.Enum.C
	case t.Kind == StructKind:
		return t.Struct.C
	case t.Kind == CallbackKind:
		return t.Callback.C
	default:
		return cTypes[t.Kind]
	}
}

// CType returns the parameter's type as the header spells it.
func (p CParam) CType() string {
	t := p.Value.Type.C()
	switch {
	case p.Role == ByValue:
		return t
	case p.Role == SliceLen:
		return "size_t"
	case p.Role == UserData:
		return "void *"
	case p.Role == DestroyParam:
		return Prefix + "destroy"
	case p.Role == ResultPtr || p.Value.Out:
		return Declare(t, "*")
	default:
		return "const " + t + " *"
	}
}

// Declare joins a C type and a name.
func Declare(ctype, name string) string {
	if ctype[len(ctype)-1] == '*' {
		return ctype + name
	}
	return ctype + " " + name
}
