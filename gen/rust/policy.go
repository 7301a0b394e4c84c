package rust

import (
	"slices"

	"github.com/gpupool/gpupool/gen/model"
)

// What only Rust needs to know about particular declarations. All others follow from the model.
var (
	// borrowers are the short-lived handles. They borrow their parents; the others count references.
	borrowers = []model.Name{"Guard", "Scope", "Transaction"}

	// respelled are the calls that leave their name to a typed form, written by hand.
	respelled = []string{
		"gpupool_pool_alloc", "gpupool_pool_alloc_partitioned", "gpupool_pool_wrap",
		"gpupool_stream_guard", "gpupool_arena_alloc", "gpupool_arena_get", "gpupool_scope_alloc",
		"gpupool_transaction_alloc", "gpupool_transaction_put", "gpupool_kernel_launch_with",
	}

	// exclusive are the calls that take &mut self, to end the slices that the typed layer has lent.
	exclusive = []string{"gpupool_transaction_flush"}

	// promises are what the caller of an unsafe call or option vouches for. Whatever takes an
	// address is unsafe without being listed.
	promises = map[string]string{
		"gpupool_pool_free_raw":        blocksPromise,
		"gpupool_pool_free_raw_batch":  blocksPromise,
		"gpupool_pool_record_use":      "The block must be the caller's.",
		"gpupool_framework_alloc":      "The stream must be a live `CUstream`, and if it is lasting, outlive the framework.",
		"gpupool_framework_free":       blocksPromise,
		"gpupool_framework_free_later": blocksPromise,
		"gpupool_framework_record_use": "The block must be the caller's, and the stream as for `alloc`.",
		"gpupool_pool_wrap": "The memory must be of the stated kind and size, must stay until the " +
			"release, and must be reached only through the buffer until then.",
		"gpupool_pool_wrap_stream": "The handle must be a live `CUstream` whenever the pool may touch " +
			"it. A stream that is dropped stays open while a clone or one of its fences lives.",
		"gpupool_guard_export": "The consumer must be zero, or a live `CUstream`.",
		"gpupool_guard_release_at": "The fence must follow all work under the guard, and all that the " +
			"guard waited for.",
		"gpupool_guard_release_synchronized": "All work under the guard must be over, and all that " +
			"the guard waited for.",
		"gpupool_kernel_launch_with": "The kernel must keep within its arguments, and write no buffer " +
			"that is passed for reading.",
		"gpupool_pool_options.context":         contextPromise,
		"gpupool_pool_options.current_context": contextPromise,
	}
)

const (
	addressPromise = "Each address must be valid for the use described above."
	blocksPromise  = "Each block must be the caller's, and no work but that described above may use it again."
	contextPromise = "The context must outlive the pool and all that comes from it."
)

func borrows(h *model.Handle) bool { return slices.Contains(borrowers, h.Name) }

func isRespelled(f *model.Func) bool { return slices.Contains(respelled, f.C) }

func callName(f *model.Func) string {
	if isRespelled(f) {
		return f.Name.Snake() + "_untyped"
	}
	return ident(f.Name)
}

// home returns the type that has the call, or nil for a free function.
func home(f *model.Func) *model.Handle {
	if f.Opens && f.Results[0].Type.Handle.Constructor == f {
		return f.Results[0].Type.Handle
	}
	return f.Owner
}

// promise returns the condition that makes a call or an option sound, or nothing if it is safe.
func promise(key string, inputs ...model.Type) string {
	if promises[key] == "" && slices.ContainsFunc(inputs, holdsAddress) {
		return addressPromise
	}
	return promises[key]
}

func holdsAddress(t model.Type) bool {
	t = element(t)
	return t.Kind == model.Ptr || t.Kind == model.Uintptr || slices.ContainsFunc(plainFields(t), holdsAddress)
}

// withSafety adds the section that rustdoc expects of an unsafe function, and returns its keyword.
func withSafety(doc model.Doc, promise string) (_ model.Doc, keyword string) {
	if promise == "" {
		return doc, "fn"
	}
	return doc.Note("# Safety").Note(promise), "unsafe fn"
}

// sharedHandles finds the handles that others keep alive.
func sharedHandles(api *model.API) map[*model.Handle]bool {
	shared := map[*model.Handle]bool{}
	for _, f := range api.Calls() {
		for _, out := range f.Outputs() {
			if child := element(out.Type).Handle; child != nil && !borrows(child) {
				for _, parent := range parents(f) {
					shared[parent.Type.Handle] = !borrows(parent.Type.Handle)
				}
			}
		}
	}
	return shared
}

// parents returns the handles that outlive the call, and that its results depend on.
func parents(f *model.Func) []*model.Value {
	return slices.DeleteFunc(slices.Clone(f.Inputs()), func(v *model.Value) bool {
		return !v.Parent || v.Consumed || v.Type.Kind != model.HandleKind
	})
}
