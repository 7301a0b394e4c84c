// Package python emits the Python binding, in three layers:
//
//   - _calls.py has one function for each C call, through ctypes. It takes handle objects, numbers,
//     buffers and tuples, and returns numbers and tuples.
//   - native/calls.gen.c has the same functions as an abi3 module, and replaces them if it was built.
//   - _api.py has the classes, with their docs and ownership, and _errors.py the exceptions. The abi3
//     module has most of their methods too, and replaces those as well.
package python

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// Emit emits the binding.
func Emit(api *model.API) ([]emit.File, error) {
	id := fingerprint(api)
	return []emit.File{errorsFile(api), callsFile(api, id), nativeFile(api, id), apiFile(api)}, nil
}

// fingerprint changes with the low-level calls, so that a stale native module is never used.
func fingerprint(api *model.API) string {
	return fmt.Sprintf("%.8x", sha256.Sum256(append(callsFile(api, "").Content, nativeFile(api, "").Content...)))
}

var keywords = strings.Fields(`and as assert async await class def del elif except finally from global
	in is lambda nonlocal not or pass raise self try while with yield`)

// ident names a parameter, a field or a method.
func ident(n model.Name) string {
	switch s := n.Snake(); {
	case s == "bytes":
		return "nbytes"
	case slices.Contains(keywords, s):
		return s + "_"
	default:
		return s
	}
}

// callName names a low-level call.
func callName(f *model.Func) string { return strings.TrimPrefix(f.C, model.Prefix) }

func errorName(m *model.Member) string { return m.Short.Pascal() + "Error" }

func tuple(items []string) string {
	if len(items) == 1 {
		return "(" + items[0] + ",)"
	}
	return parenthesized(items)
}

func parenthesized(items []string) string { return "(" + strings.Join(items, ", ") + ")" }

// file is a Python module being written.
type file struct {
	*emit.Writer
	api *model.API
}

func newFile(api *model.API, summary string) file {
	f := file{&emit.Writer{Tab: "    "}, api}
	f.Line("# %s\n\"\"\"%s\"\"\"\n", emit.Banner, summary)
	return f
}

func (f file) docstring(doc model.Doc) {
	lines := emit.Map(doc.Lines(f.Room()-6, f.mention), strings.NewReplacer(`\`, `\\`, `"""`, `\"\"\"`).Replace)
	switch {
	case len(lines) == 1 && !strings.HasSuffix(lines[0], `"`):
		f.Line(`"""%s"""`, lines[0])
	case len(lines) > 0:
		f.Line("\"\"\"%s\n\"\"\"", strings.Join(lines, "\n"))
	}
}

func (f file) mention(ref *model.Ref) string {
	name := ref.Type.Go
	switch {
	case ref.Param != nil:
		name = ident(ref.Param.Name)
	case ref.Field != nil:
		name = ident(ref.Field.Name)
	case ref.Member != nil && ref.Type.Enum == f.api.Status:
		name = errorName(ref.Member)
	case ref.Member != nil:
		name += "." + ref.Member.Short.Upper()
	case ref.Func != nil && ref.Func.Owner != nil:
		name = string(ref.Func.Owner.Name) + "." + ident(ref.Func.Name)
	case ref.Func != nil && constructed(ref.Func) != nil:
		name = string(constructed(ref.Func).Name)
	case ref.Func != nil:
		name = ident(ref.Func.Name)
	}
	return "`" + name + "`"
}

// constructed returns the handle whose constructor f is, or nil.
func constructed(f *model.Func) *model.Handle {
	if f.Opens && f.Results[0].Type.Handle.Constructor == f {
		return f.Results[0].Type.Handle
	}
	return nil
}

// carries reports whether any of the values that pick finds in the calls is the struct, or a list of it.
func carries(calls []*model.Func, pick func(*model.Func) []*model.Value, s *model.Struct) bool {
	return slices.ContainsFunc(calls, func(f *model.Func) bool {
		return slices.ContainsFunc(pick(f), func(v *model.Value) bool { return item(v.Type).Struct == s })
	})
}

// item is the type of a list's items, or else the type itself.
func item(t model.Type) model.Type { return *cmp.Or(t.Elem, &t) }

// arguments returns the parameters that a call reads.
func arguments(f *model.Func) []*model.Value {
	return slices.DeleteFunc(slices.Clone(f.Params), isCount)
}

func taken(api *model.API, s *model.Struct) bool { return carries(api.Calls(), arguments, s) }

func returned(api *model.API, s *model.Struct) bool {
	return carries(api.Calls(), (*model.Func).Outputs, s)
}

func status(api *model.API, short model.Name) int64 {
	i := slices.IndexFunc(api.Status.Members, func(m *model.Member) bool { return m.Short == short })
	return api.Status.Members[i].Value
}

// The built-in exceptions that callers would think of catching.
var builtinErrors = map[model.Name]string{
	"InvalidArgument": "ValueError", "OutOfMemory": "MemoryError", "Timeout": "builtins.TimeoutError",
}

func errorsFile(api *model.API) emit.File {
	f := newFile(api, "The exceptions, one for each status of the C ABI.")
	names := append([]string{"Error"}, emit.Map(api.Status.Members, errorName)...)
	if slices.Contains(names, "TimeoutError") {
		f.Line("import builtins\n")
	}
	f.all(names)
	f.Line("\n\nclass Error(Exception):\n    \"\"\"The base of gpupool's exceptions.\"\"\"")
	for _, m := range api.Status.Members {
		f.Line("\n\nclass %s(%s):", errorName(m), strings.TrimSuffix("Error, "+builtinErrors[m.Short], ", "))
		f.Indent(func() {
			f.docstring(m.Doc)
			if len(m.Doc) == 0 {
				f.Line("pass")
			}
		})
	}
	f.Line("\n\nOUT_OF_MEMORY = %d\n\n_BY_STATUS: dict[int, type[Error]] = {", status(api, "OutOfMemory"))
	for _, m := range api.Status.Members {
		f.Line("    %d: %s,", m.Value, errorName(m))
	}
	f.Line(`}


def from_status(status: int, message: str) -> Error:
    return _BY_STATUS.get(status, Error)(message)`)
	return f.File("python/gpupool/_errors.py")
}

func (f file) all(names []string) {
	f.List("__all__ = [", emit.Map(slices.Sorted(slices.Values(names)), quote), ",", "]")
}

func quote(s string) string { return `"` + s + `"` }
