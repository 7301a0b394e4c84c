package rust

import (
	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

const sysPreamble = `use std::ffi::{c_char, c_void};

/// The version of the ABI that this module describes.
pub const GPUPOOL_ABI_VERSION: u32 = %d;

/// The size of a text field, with its NUL.
pub const GPUPOOL_TEXT_BYTES: usize = %d;

/// The status of a call that succeeded.
pub const GPUPOOL_OK: gpupool_status = 0;

/// Any handle. Zero is none.
pub type gpupool_handle = u64;

/// An address in device or pinned memory.
pub type gpupool_ptr = u64;

/// Releases a callback's user data. The library calls it once, even if the call that took it fails.
pub type gpupool_destroy = Option<unsafe extern "C" fn(user_data: *mut c_void)>;`

const libraryPreamble = `/// Explains the last failure on this thread, until the next one.
pub gpupool_last_error: unsafe extern "C" fn() -> *const c_char,

/// Whether that failure was a request for memory that can never fit, whatever is freed.
pub gpupool_last_error_is_hopeless: unsafe extern "C" fn() -> bool,

/// Frees a string that a call has handed to the caller.
pub gpupool_string_free: unsafe extern "C" fn(string: *mut c_char),`

func sysFile(api *model.API) emit.File {
	w := sysWriter{newWriter()}
	w.Line(sysPreamble, model.ABIVersion, model.TextBytes)
	for _, e := range append([]*model.Enum{api.Status}, api.Enums...) {
		w.declare(e.Doc, "pub type %s = i32;", e.C)
		for _, m := range e.Members {
			w.doc(m.Doc)
			w.Line("pub const %s: %s = %d;", m.C, e.C, m.Value)
		}
	}
	for _, h := range api.Handles {
		w.declare(h.Doc, "#[repr(transparent)]\n#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]")
		w.Line("pub struct %s(pub gpupool_handle);", h.C)
	}
	for _, s := range api.Structs {
		w.structure(s)
	}
	for _, c := range api.Callbacks {
		w.declare(c.Doc, "pub type %s =", c.C)
		w.Indent(func() { w.List(`Option<unsafe extern "C" fn(`, callbackParams(c), ",", ")>;") })
	}
	w.library(api.Calls())
	return w.File("rust/src/sys/generated.rs")
}

type sysWriter struct{ writer }

func (w sysWriter) doc(doc model.Doc) {
	w.docWith(doc, func(ref *model.Ref) string { return "`" + ref.C + "`" })
}

func (w sysWriter) declare(doc model.Doc, format string, args ...any) {
	w.Line("")
	w.doc(doc)
	w.Line(format, args...)
}

func (w sysWriter) structure(s *model.Struct) {
	w.declare(s.Doc, "#[repr(C)]\n#[derive(Clone, Copy, Debug)]")
	w.block("pub struct "+s.C, func() {
		if s.Layout != model.Plain {
			w.Line("/// Set this to the size of the struct.\npub struct_size: usize,")
		}
		for _, f := range s.Fields {
			w.doc(f.Doc)
			w.Line("pub %s: %s,", escape(f.C), sysType(f.Type))
		}
	})
}

func (w sysWriter) library(calls []*model.Func) {
	w.Line("\n/// The functions of `libgpupool.so`. [`library`](super::library) returns them.\n#[non_exhaustive]")
	w.block("pub struct Library", func() {
		w.Line(libraryPreamble)
		for _, f := range calls {
			params := emit.Map(f.CParams, func(p model.CParam) string { return escape(p.Name) + ": " + sysParam(p) })
			end := "),"
			if f.Fallible {
				end = ") -> gpupool_status,"
			}
			w.Line("")
			w.doc(f.Doc)
			w.List("pub "+f.C+`: unsafe extern "C" fn(`, params, ",", end)
		}
	})
	w.Line("\nsuper::resolve! {")
	w.block("", func() {
		w.Line("gpupool_last_error\ngpupool_last_error_is_hopeless\ngpupool_string_free")
		for _, f := range calls {
			w.Line("%s", f.C)
		}
	})
}

var sysTypes = map[model.Kind]string{
	model.Bool: "bool", model.Byte: "u8", model.Int32: "i32", model.Int64: "i64", model.Uint32: "u32",
	model.Uint64: "u64", model.Uintptr: "usize", model.Float64: "f64", model.Duration: "i64",
	model.String: "*const c_char", model.OwnedString: "*mut c_char", model.Text: "[c_char; GPUPOOL_TEXT_BYTES]",
}

// sysType spells a type of the header. For a slice that is the type pointed to.
func sysType(t model.Type) string {
	if t.IsBytes() {
		return "c_void"
	}
	if name, ok := sysTypes[element(t).Kind]; ok {
		return name
	}
	return t.C()
}

func sysParam(p model.CParam) string {
	t := sysType(p.Value.Type)
	switch {
	case p.Role == model.ByValue:
		return t
	case p.Role == model.SliceLen:
		return "usize"
	case p.Role == model.UserData:
		return "*mut c_void"
	case p.Role == model.DestroyParam:
		return "gpupool_destroy"
	case p.Role == model.ResultPtr || p.Value.Out:
		return "*mut " + t
	default:
		return "*const " + t
	}
}

func callbackParams(c *model.Callback) []string {
	rest := emit.Map(c.Params, func(v *model.Value) string { return escape(v.C) + ": " + sysType(v.Type) })
	return append([]string{"user_data: *mut c_void"}, rest...)
}
