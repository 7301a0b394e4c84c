package rust

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func typesFile(api *model.API) emit.File {
	w := newWriter()
	w.Line("use super::*;")
	w.errorKind(api.Status)
	for _, e := range api.Enums {
		w.enum(e)
	}
	for _, s := range api.Structs {
		w.Line("")
		w.doc(s.Doc)
		switch s.Layout {
		case model.Plain:
			w.plain(s)
		case model.Options:
			w.options(s)
		case model.Result:
			w.result(s)
		}
	}
	for _, c := range api.Callbacks {
		w.callback(c)
	}
	return w.File("rust/src/untyped/types.rs")
}

func (w writer) errorKind(e *model.Enum) {
	w.Line("")
	w.doc(e.Doc)
	w.Line("#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]\n#[non_exhaustive]")
	w.block("pub enum ErrorKind", func() {
		for _, m := range e.Members {
			w.doc(m.Doc)
			w.Line("%s,", m.Short.Pascal())
		}
		w.Line("/// Means that `libgpupool.so` is missing, or does not match this crate.\nLibrary,")
	})
	w.enumFromSys("ErrorKind", e, "Self::Internal")
}

func hasDefault(t model.Type) bool {
	return t.Kind != model.EnumKind || slices.ContainsFunc(t.Enum.Members, func(m *model.Member) bool { return m.Value == 0 })
}

func (w writer) derive(defaults bool, traits string) {
	if defaults {
		traits = strings.Replace(traits, "Debug", "Debug, Default", 1)
	}
	w.Line("#[derive(%s)]", traits)
}

func (w writer) enum(e *model.Enum) {
	w.Line("")
	w.doc(e.Doc)
	w.Line("#[repr(i32)]")
	w.derive(hasDefault(model.Type{Kind: model.EnumKind, Enum: e}), "Clone, Copy, Debug, PartialEq, Eq, Hash")
	w.Line("#[non_exhaustive]")
	w.block("pub enum "+e.Name.Pascal(), func() {
		for _, m := range e.Members {
			w.doc(m.Doc)
			if m.Value == 0 {
				w.Line("#[default]")
			}
			w.Line("%s = sys::%s,", m.Short.Pascal(), m.C)
		}
	})
	w.enumFromSys(e.Name.Pascal(), e, fmt.Sprintf(`unreachable!("{raw} is no %s")`, e.C))
}

func (w writer) enumFromSys(name string, e *model.Enum, otherwise string) {
	w.Line("")
	w.block("impl "+name, func() {
		w.block("pub(crate) fn from_sys(raw: sys::"+e.C+") -> Self", func() {
			w.block("match raw", func() {
				for _, m := range e.Members {
					w.Line("sys::%s => Self::%s,", m.C, m.Short.Pascal())
				}
				w.Line("_ => %s,", otherwise)
			})
		})
	})
}

func (w writer) publicFields(s *model.Struct, spell func(model.Type) string) {
	w.block("pub struct "+s.Name.Pascal(), func() {
		for _, f := range s.Fields {
			w.doc(f.Doc)
			w.Line("pub %s: %s,", ident(f.Name), spell(f.Type))
		}
	})
}

func (w writer) plain(s *model.Struct) {
	w.Line("#[repr(C)]")
	w.derive(!slices.ContainsFunc(s.Fields, func(f *model.Field) bool { return !hasDefault(f.Type) }),
		"Clone, Copy, Debug, PartialEq")
	w.publicFields(s, inPlaceType)
	w.Line("\nconvert::same_layout!(%s, sys::%s);", s.Name.Pascal(), s.C)
}

func (w writer) result(s *model.Struct) {
	w.Line("#[derive(Clone, Debug, PartialEq)]\n#[non_exhaustive]")
	w.publicFields(s, valueType)
	w.Line("")
	w.block("impl "+s.Name.Pascal(), func() {
		w.block("pub(super) fn from_sys(raw: &sys::"+s.C+") -> Self", func() {
			w.block("Self", func() {
				for _, f := range s.Fields {
					w.Line("%s: %s,", ident(f.Name), fromC(f.Type, "raw."+escape(f.C)))
				}
			})
		})
	})
}

// options writes a builder, whose fields are private so that some setters can be unsafe.
func (w writer) options(s *model.Struct) {
	name := s.Name.Pascal()
	w.Line("#[derive(Clone, Debug, Default)]\n#[must_use]")
	w.block("pub struct "+name, func() {
		for _, f := range s.Fields {
			if f.Type.Kind == model.String {
				w.Line("%s: convert::OptionalText,", ident(f.Name))
			} else {
				w.Line("%s: %s,", ident(f.Name), valueType(f.Type))
			}
		}
	})
	w.Line("")
	w.block("impl "+name, func() {
		w.Line("/// Returns the defaults.")
		w.block("pub fn new() -> Self", func() { w.Line("Self::default()") })
		for _, f := range s.Fields {
			w.setter(s, f)
		}
		w.Line("")
		w.block("pub(super) fn to_sys(&self) -> Result<sys::"+s.C+">", func() {
			w.Line("Ok(sys::%s {", s.C)
			w.Indent(func() {
				w.Line("struct_size: size_of::<sys::%s>(),", s.C)
				for _, f := range s.Fields {
					field := ident(f.Name)
					if f.Type.Kind == model.String {
						w.Line("%s: self.%s.as_ptr(%q)?,", escape(f.C), field, field)
					} else {
						w.Line("%s: %s,", escape(f.C), toC(f.Type, "self."+field, field))
					}
				}
			})
			w.Line("})")
		})
	})
}

func (w writer) setter(s *model.Struct, f *model.Field) {
	field := ident(f.Name)
	doc, keyword := withSafety(f.Doc, promise(s.C+"."+f.C, f.Type))
	w.Line("")
	w.doc(doc)
	w.block(fmt.Sprintf("pub %s %s(mut self, %[2]s: %s) -> Self", keyword, field, valueType(f.Type)), func() {
		if f.Type.Kind == model.String {
			w.Line("self.%[1]s.set(%[1]s);\nself", field)
		} else {
			w.Line("self.%[1]s = %[1]s;\nself", field)
		}
	})
}

// lend names the function that hands a closure to C.
func lend(c *model.Callback) string { return "lend_" + c.Name.Snake() }

func (w writer) callback(c *model.Callback) {
	runner := "repeating"
	if c.Once {
		runner = "once"
	}
	params := emit.Map(callbackParams(c), strings.NewReplacer(": gpupool_", ": sys::gpupool_", "c_void", "std::ffi::c_void").Replace)
	args := emit.Map(c.Params, func(v *model.Value) string { return fromC(v.Type, escape(v.C)) })
	where := "where\n    F: " + closure(c) + ",\n{"
	w.Line("")
	w.doc(c.Doc)
	w.Line("pub type %s = Box<dyn %s>;\n", c.Name.Pascal(), closure(c))
	w.Line("pub(super) fn %s<F>(closure: Option<F>) -> callback::Lent<sys::%s>\n%s", lend(c), c.C, where)
	w.block("", func() {
		w.List(`unsafe extern "C" fn run<F>(`, params, ",", ")")
		w.Line("%s", where)
		w.block("", func() {
			w.Line("unsafe { callback::%s::<F>(user_data, |f| f(%s)) }", runner, strings.Join(args, ", "))
		})
		w.Line("callback::lend(closure, Some(run::<F>))")
	})
}
