// Package rust emits the two generated layers of the crate: sys, which is the header in Rust, and
// untyped, which is safe. They stand on rust/src/runtime, and the typed layer stands on them.
package rust

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// Emit writes both layers.
func Emit(api *model.API) ([]emit.File, error) {
	if err := checkOutputs(api); err != nil {
		return nil, err
	}
	return []emit.File{sysFile(api), typesFile(api), handlesFile(api)}, nil
}

// checkOutputs refuses what the library would write in place, and Rust could not take on trust.
func checkOutputs(api *model.API) error {
	isEnum := func(t model.Type) bool { return t.Kind == model.EnumKind }
	for _, f := range api.Calls() {
		for _, v := range f.Outputs() {
			if isEnum(element(v.Type)) && v.Out || slices.ContainsFunc(plainFields(element(v.Type)), isEnum) {
				return fmt.Errorf("%s: Rust cannot receive an enum in a slice or a plain struct", f.C)
			}
			if v.Out && element(v.Type).Kind == model.HandleKind && v.SameLen == nil {
				return fmt.Errorf("%s: Rust cannot tell how many handles %s receives", f.C, v.C)
			}
		}
	}
	return nil
}

type writer struct{ *emit.Writer }

func newWriter() writer {
	w := writer{&emit.Writer{Tab: "    "}}
	w.Line("// %s\n", emit.Banner)
	return w
}

// block writes body between braces. The line that opens it may already have been written.
func (w writer) block(open string, body func()) {
	if open != "" {
		w.Line("%s {", open)
	}
	w.Indent(body)
	w.Line("}")
}

func (w writer) doc(doc model.Doc) { w.docWith(doc, link) }

func (w writer) docWith(doc model.Doc, name func(*model.Ref) string) {
	for i, block := range doc {
		if i > 0 && (block.Kind != model.Item || doc[i-1].Kind != model.Item) {
			w.Line("///")
		}
		lines := model.Doc{block}.Lines(w.Room()-len("/// "), name)
		if block.Kind == model.Verbatim { // or rustdoc would compile it
			lines = slices.Concat([]string{"```text"}, lines, []string{"```"})
		}
		for _, line := range lines {
			w.Line("%s", strings.TrimRight("/// "+line, " "))
		}
	}
}

// link mentions a declaration of the safe layer.
func link(ref *model.Ref) string {
	switch {
	case ref.Param != nil:
		return "`" + ident(ref.Param.Name) + "`"
	case ref.Field != nil:
		return "`" + ident(ref.Field.Name) + "`"
	case ref.Func != nil && home(ref.Func) != nil:
		return fmt.Sprintf("[`%s::%s`]", home(ref.Func).Name.Pascal(), callName(ref.Func))
	case ref.Func != nil:
		return fmt.Sprintf("[`%s()`]", callName(ref.Func))
	case ref.Member != nil:
		return fmt.Sprintf("[`%s::%s`]", typeName(ref.Type), ref.Member.Short.Pascal())
	default:
		return "[`" + typeName(ref.Type) + "`]"
	}
}

var keywords = strings.Fields(`abstract as async await become box crate do dyn enum extern false final
	fn gen impl in let loop macro match mod move mut override priv pub ref self static super trait true
	try type typeof unsafe unsized use virtual where while yield`)

func ident(name model.Name) string { return escape(name.Snake()) }

func escape(name string) string {
	if slices.Contains(keywords, name) {
		return name + "_"
	}
	return name
}

// tuple spells none, one or several values.
func tuple(items []string) string {
	if len(items) == 1 {
		return items[0]
	}
	return "(" + strings.Join(items, ", ") + ")"
}
