package rust

import (
	"fmt"
	"slices"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func handlesFile(api *model.API) emit.File {
	w, shared := newWriter(), sharedHandles(api)
	write := func(f *model.Func) { call{w, f, shared}.write() }
	w.Line("use super::*;")
	for _, f := range api.Functions {
		if home(f) == nil {
			w.Line("")
			write(f)
		}
	}
	for _, h := range api.Handles {
		w.handle(h, shared[h])
		calls := slices.DeleteFunc(api.Calls(), func(f *model.Func) bool { return home(f) != h })
		w.Line("")
		w.block("impl "+handleType(h, "'_"), func() { emit.Apart(w.Writer, calls, write) })
	}
	return w.File("rust/src/untyped/handles.rs")
}

func (w writer) handle(h *model.Handle, shared bool) {
	doc, fields := h.Doc, "Owner"
	if h.Destructor != nil {
		note := "Dropping it is [`%s::%s`], without the error."
		if shared {
			note = "Clones share it, and what comes from it keeps it open. Dropping the last of those " +
				"is [`%s::%s`], without the error."
		}
		doc = doc.Note(fmt.Sprintf(note, h.Name.Pascal(), callName(h.Destructor)))
	}
	w.Line("")
	w.doc(doc)
	switch {
	case shared:
		fields = "Shared"
		w.Line("#[derive(Clone)]")
	case borrows(h):
		fields = "Borrower<'a>"
	}
	if borrows(h) || h.HoldsCallback {
		w.Line(`#[must_use = "it ends when it is dropped"]`)
	}
	w.Line("pub struct %s(pub(crate) %s);\n", handleType(h, "'a"), fields)
	if h.Destructor == nil {
		w.Line("handle!(%s, %s);", handleType(h, "'a"), h.C)
	} else {
		w.Line("handle!(%s, %s, %s);", handleType(h, "'a"), h.C, h.Destructor.C)
	}
}
