package python

import (
	"slices"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// sugared lists the handles whose public class is written by hand, as a subclass of the generated
// NAMEBase. The methods listed are given another signature there, so their generated form is private.
var sugared = map[model.Name][]model.Name{
	"Pool":        {"Alloc", "AllocPartitioned", "Wrap", "WrapStream", "LoadModule", "Scope"},
	"Stream":      {"Guard"},
	"Fence":       {},
	"Buffer":      {"Download", "Fill", "FillRange", "Partition"},
	"Guard":       {},
	"Partitioned": {},
	"Transaction": {"Alloc"},
	"Scope":       {"Alloc", "Scope"},
	"Arena":       {"Alloc"},
	"Kernel":      {},
}

// defaultOf overrides the zero value as a parameter's default, or returns nothing.
func defaultOf(v *model.Value) string {
	switch {
	case v.Name == "device" && v.Optional:
		return `"auto"`
	case v.Name == "align":
		return "0"
	}
	return ""
}

// sizes lists, by call, the parameters that may be written as text, such as "8GiB".
var sizes = map[string][]string{
	"gpupool_open":                {"limit", "staging_limit", "pinned_limit"},
	"gpupool_pool_set_limit":      {"nbytes"},
	"gpupool_framework_set_limit": {"nbytes"},
	"gpupool_pool_arena":          {"nbytes"},
	"gpupool_arena_resize":        {"nbytes"},
}

func sizesOf(f *model.Func) []string {
	params, _ := signature(f)
	names := emit.Map(params, func(p param) string { return p.name })
	return slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(sizes[f.C], name) })
}

// A freeing is a call that takes back raw addresses. after is what follows them among its arguments.
type freeing struct{ call, after string }

// frees has one for each call that returns raw addresses.
var frees = map[string]freeing{
	"gpupool_pool_alloc_raw":             {"gpupool_pool_free_raw", ", c_stream"},
	"gpupool_pool_alloc_raw_aligned":     {"gpupool_pool_free_raw", ", c_stream"},
	"gpupool_pool_alloc_raw_batch":       {"gpupool_pool_free_raw_batch", ", c_stream"},
	"gpupool_framework_alloc":            {"gpupool_framework_free", ""},
	"gpupool_framework_alloc_pinned":     {"gpupool_framework_free", ""},
	"gpupool_framework_alloc_streamless": {"gpupool_framework_free", ""},
}

// isPath reports whether the parameter names a file, and so may be any os.PathLike.
func isPath(v *model.Value) bool { return v.Name == "path" && v.Type.Kind == model.String }

// revokes reports whether the call ends an object that may have handed out views of host memory.
func revokes(f *model.Func) bool {
	return f.Owner != nil && (f.Owner.Name == "Guard" || f.Owner.Name == "Transaction") &&
		slices.Contains(ownershipOf(f).ended, "self")
}

// checksLayout reports whether the call's data must suit the receiver's dtype and, with no offset, its size.
func checksLayout(f *model.Func) bool { return f.C == "gpupool_buffer_upload" }

// checksSource reports whether the call's source must suit the receiver's dtype.
func checksSource(f *model.Func) bool {
	return f.C == "gpupool_buffer_copy_from" || f.C == "gpupool_buffer_copy_range"
}

// grantsWriting reports whether views and arrays of the guard that the call returns are writable.
func grantsWriting(f *model.Func) bool {
	return (f.Name == "Write" || f.Name == "WriteBlocking") && len(f.Results) == 1 && f.Results[0].Type.Go == "Guard"
}

// narrow turns a list of views into one of their first fields, the addresses. Python uses no more of
// them, and an object for each would cost more than the guard.
func narrow(t model.Type) model.Type {
	if t.Kind == model.Slice && t.Elem.Go == "View" {
		t.Elem = &t.Elem.Struct.Fields[0].Type
	}
	return t
}

// publicOutputs returns the outputs with the types that the method gives them.
func publicOutputs(f *model.Func) (outputs []*model.Value) {
	for _, v := range f.Outputs() {
		outputs = append(outputs, &model.Value{Type: narrow(v.Type)})
	}
	return outputs
}

func className(h *model.Handle) string {
	if _, ok := sugared[h.Name]; ok {
		return string(h.Name) + "Base"
	}
	return string(h.Name)
}

func methodName(f *model.Func) string {
	if f.Owner != nil && slices.Contains(sugared[f.Owner.Name], f.Name) {
		return "_" + ident(f.Name)
	}
	return ident(f.Name)
}
