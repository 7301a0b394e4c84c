// Package model describes the API of package core in terms that every language can follow.
//
// [Load] reads core's declarations and decides everything that is not a matter of spelling: which
// calls exist, who owns what, and the C signature of each call. Emitters only spell it.
//
// Types say most of it. The rest comes from directives, lines at the end of a doc comment:
//
//	//gpupool:go-only          not exported; on a type, it covers the methods
//	//gpupool:destructor       the method ends its handle
//	//gpupool:parent NAME...   wrappers of the returned handles keep these alive
//	//gpupool:blocking         the call may block the host
//	//gpupool:consumes NAME    on success the call ends this handle
//	//gpupool:optional NAME... the zero value is allowed
//	//gpupool:out NAME...      the slice is written, not read
//	//gpupool:property         a cheap getter
//	//gpupool:borrowed         the caller does not own the returned handle
//
// A few names are known: the types Handle, Ptr and Code, the callback types HostFunc and Notice,
// and the functions Open, Discard and Quiesce.
package model

import "slices"

// ABIVersion changes whenever a program built against the previous header would break.
const ABIVersion = 1

// Prefix begins every public C symbol.
const Prefix = "gpupool_"

// TextBytes is the size of a [Text] field, with its terminating NUL.
const TextBytes = 256

// API is everything that core exports. Lists are in source order, but for Handles.
type API struct {
	ImportPath string
	Status     *Enum // the error codes; zero is success and is not listed
	Enums      []*Enum
	Handles    []*Handle
	Structs    []*Struct
	Callbacks  []*Callback
	Functions  []*Func // the calls that have no receiver
}

// Calls returns the functions, then the methods of each handle.
func (a *API) Calls() []*Func {
	calls := append([]*Func(nil), a.Functions...)
	for _, h := range a.Handles {
		calls = append(calls, h.Methods...)
	}
	return calls
}

// Decl is what all declarations have.
type Decl struct {
	Name Name
	C    string // its name in the header
	Doc  Doc
}

// Kind is the form in which a value crosses the boundary.
type Kind int

// The kinds, each with its C type where that is fixed.
const (
	Bool         Kind = iota + 1 // bool, one byte
	Byte                         // uint8_t; a slice of them is untyped memory, void *
	Int32                        // int32_t
	Int64                        // int64_t, for Go's int too
	Uint32                       // uint32_t
	Uint64                       // uint64_t
	Uintptr                      // uintptr_t
	Float64                      // double
	Ptr                          // gpupool_ptr, a uint64_t address
	Duration                     // int64_t nanoseconds; negative means forever
	String                       // const char *, UTF-8, copied by the call
	OwnedString                  // char *, a result that the caller passes to gpupool_string_free
	Text                         // char[TextBytes] in a result struct, NUL-terminated
	AnyHandle                    // gpupool_handle
	HandleKind                   // 64 bits, an opaque pointer in C; zero is none
	EnumKind                     // int32_t
	StructKind                   // see Layout
	Slice                        // a pointer and a length
	CallbackKind                 // a function pointer, its user data, and a function to destroy that
	Status                       // gpupool_status, an int32_t; a callback's error parameter
)

// Type is a kind, with the declaration or element type that the kind calls for.
type Type struct {
	Kind     Kind
	Go       string // the name in Go, without its package; empty for a slice
	Elem     *Type
	Handle   *Handle
	Enum     *Enum
	Struct   *Struct
	Callback *Callback
}

// IsScalar reports whether the type is one value with the same bytes in Go and in C.
func (t Type) IsScalar() bool {
	return t.Kind >= Bool && t.Kind <= Duration || t.Kind >= AnyHandle && t.Kind <= EnumKind
}

// IsBytes reports whether the type is a slice of untyped memory.
func (t Type) IsBytes() bool { return t.Kind == Slice && t.Elem.Kind == Byte }

// Handle is one kind of handle, a class in most languages.
type Handle struct {
	Decl
	Methods     []*Func
	Constructor *Func // one of API.Functions, or nil
	Destructor  *Func // one of Methods, or nil
	// HoldsCallback is set when the handle stands for a repeating callback, which ends with it.
	// Finalizers leave such a handle alone, so that ignoring it does not cancel the callback.
	HoldsCallback bool
	// Vouched makes every call that works on such a handle vouch for it. See Value.
	Vouched bool
}

// Enum is a named int32 with constants.
type Enum struct {
	Decl
	Members []*Member
}

// Member is a constant of an enum. Its Name is the Go name.
type Member struct {
	Decl
	Short Name // without the prefix that it shares with the others: Pinned, OutOfMemory
	Value int64
}

// Layout says how a struct is passed.
type Layout int

// The layouts. The last two begin with `size_t struct_size`, which the caller sets and Fields
// does not list, so that they can grow.
const (
	Plain   Layout = iota // scalars only; passed by value, or in slices
	Options               // named *Options; a const pointer, where null and zero mean default
	Result                // named *Info or *Stats; filled in by the call; its handles are borrowed
)

// Struct is a record of scalars and strings.
type Struct struct {
	Decl
	Layout Layout
	Fields []*Field
}

// HasHandles reports whether any field names an object.
func (s *Struct) HasHandles() bool {
	return slices.ContainsFunc(s.Fields, func(f *Field) bool { return f.Type.Kind == HandleKind || f.Type.Kind == AnyHandle })
}

// Field is a field of a struct.
type Field struct {
	Decl
	Type Type
}

// Callback is a function type. In C it takes `void *user_data` first, then Params.
//
// A call that takes one also takes its user data and a function that destroys the data. The library
// calls that exactly once, on any thread, after the last use, even if the call fails. Neither
// function is called after gpupool_quiesce.
type Callback struct {
	Decl
	Params []*Value // scalars and statuses
	Once   bool     // it runs at most once; otherwise until the handle that the call returned ends
	// InStream is set when it runs on a driver thread, where destructors turn into discards and
	// other calls fail.
	InStream bool
}

// Value is a receiver, a parameter or a result.
type Value struct {
	Name     Name
	C        string // its name in the header
	Type     Type
	Optional bool   // zero, null or none is allowed
	Consumed bool   // a successful call ends this handle
	Parent   bool   // wrappers of the handles that the call returns keep this alive
	Out      bool   // the call writes this slice
	Vouched  bool   // the C entry point asks the driver whether this handle's stream is being captured
	Lasting  *Value // for a vouched CUstream: the flag, if any, that makes it needless to ask for its id
	SameLen  *Value // for an Out slice other than bytes: the input slice that gives its length, if any
}

// Func is a function or a method. Its C name is the exported symbol.
type Func struct {
	Decl
	Owner    *Handle // nil for a function
	Receiver *Value  // nil for a function
	Params   []*Value
	Results  []*Value // without the error
	CParams  []CParam

	Fallible   bool // it returns a status; otherwise it is void, and safe anywhere
	Destructor bool
	Blocking   bool
	Property   bool
	Borrowed   bool // the handles that it returns are not the caller's to end
	Frees      bool // it only gives something back, so in a forked child it does nothing and succeeds
	Queued     bool // it only queues an address, which C does where it can, so a host function may call it
	Retry      bool // on running out of memory, unless that is hopeless, wrappers collect garbage and call it once more
	Opens      bool // it may start a driver
}

// Inputs returns the receiver, if any, and the parameters.
func (f *Func) Inputs() []*Value {
	if f.Receiver == nil {
		return f.Params
	}
	return append([]*Value{f.Receiver}, f.Params...)
}

// Outputs returns the results, then the slices other than bytes that the call fills.
func (f *Func) Outputs() []*Value {
	outputs := append([]*Value(nil), f.Results...)
	for _, p := range f.Params {
		if p.Out && !p.Type.IsBytes() {
			outputs = append(outputs, p)
		}
	}
	return outputs
}

// Role is the part of a Value that a C parameter carries.
type Role int

// The roles, each with its C type, where T is the type of the Value or of its elements.
const (
	ByValue      Role = iota // T: a scalar, a string, a plain struct or a function pointer
	OptionsPtr               // const T *
	ResultPtr                // T *, written on success
	SliceData                // const T *, or T * if the Value is Out
	SliceLen                 // size_t, in elements
	UserData                 // void *
	DestroyParam             // gpupool_destroy, which is void (*)(void *user_data), or null
)

// CParam is one parameter of a C function.
type CParam struct {
	Name  string
	Role  Role
	Value *Value
}
