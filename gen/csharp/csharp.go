// Package csharp emits the C# binding into csharp/src/Generated:
//
//   - Native.g.cs mirrors the C header, under the header's names.
//   - Types.g.cs, Exceptions.g.cs and Callbacks.g.cs hold the public values.
//   - Each handle is a partial class in a file of its own, which csharp/src/Typed may add to.
//
// The output leans on csharp/src/Runtime, which knows nothing of any one API.
package csharp

import (
	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// Emit emits the binding.
func Emit(api *model.API) ([]emit.File, error) {
	files := []emit.File{
		newFile(api).write("Native", file.native),
		newFile(api).write("Types", file.types),
		newFile(api).write("Exceptions", file.exceptions),
		newFile(api).write("Callbacks", file.callbacks),
		newFile(api).write(functionsClass, file.functions),
	}
	for _, h := range api.Handles {
		files = append(files, newFile(api).write(typeName(h.Name), func(f file) { f.class(h) }))
	}
	return files, nil
}

// file is a C# source file being written.
type file struct {
	*emit.Writer
	api *model.API
}

func newFile(api *model.API) file { return file{&emit.Writer{Tab: "    "}, api} }

func (f file) write(name string, body func(file)) emit.File {
	f.Line("// %s\n#nullable enable\n\nnamespace GpuPool;", emit.Banner)
	body(f)
	return f.File("csharp/src/Generated/" + name + ".g.cs")
}

func (f file) braces(body func()) {
	f.Line("{")
	f.Indent(body)
	f.Line("}")
}

func (f file) functions() {
	f.Line("\n/// <summary>The calls that belong to no object.</summary>")
	f.Line("public static unsafe partial class %s", functionsClass)
	f.braces(func() { emit.Apart(f.Writer, f.callsOf(nil), f.method) })
}

func (f file) class(h *model.Handle) {
	name := typeName(h.Name)
	doc := h.Doc
	if h.HoldsCallback {
		doc = doc.Note("It has no finalizer: the callback stays until this is disposed.")
	}
	f.Line("")
	f.doc(doc)
	f.Line("public unsafe partial class %s : GpuObject", name)
	f.braces(func() {
		f.Line("internal %s(ulong handle, bool owned, object? parent = null, object? otherParent = null)", name)
		f.Line("    : base(handle, owned, parent, otherParent) { }\n")
		f.Line("private protected %s(%[1]s original) : base(original) { }\n", name)
		if h.Destructor != nil {
			f.Line("private protected override Code Destroy() => Native.%s(NativeHandle);\n", h.Destructor.C)
		}
		emit.Apart(f.Writer, f.callsOf(h), f.method)
	})
}

func (f file) callsOf(h *model.Handle) (calls []*model.Func) {
	for _, call := range f.api.Calls() {
		if home(call) == h {
			calls = append(calls, call)
		}
	}
	return calls
}

// home returns the handle whose class has the call. A function that opens a handle is static there.
func home(call *model.Func) *model.Handle {
	if call.Opens {
		return call.Results[0].Type.Handle
	}
	return call.Owner
}

func isConstructor(call *model.Func) bool { return call.Opens && home(call).Constructor == call }
