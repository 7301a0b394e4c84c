package csharp

import (
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// glue stands for a space inside a tag, where a line must not break.
const glue = "\x00"

var (
	escapeXML  = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;").Replace
	escapeCref = strings.NewReplacer("<", "{", ">", "}", "?", "").Replace
)

// doc writes the first block as the summary, and the others as remarks.
func (f file) doc(doc model.Doc) {
	if len(doc) == 0 {
		return
	}
	f.element("<summary>", doc[:1], "</summary>")
	switch remarks := doc[1:]; {
	case len(remarks) == 1 && remarks[0].Kind == model.Paragraph:
		f.element("<remarks>", remarks, "</remarks>")
	case len(remarks) > 0:
		f.Line("/// <remarks>")
		for i, block := range remarks {
			tag := "para"
			if block.Kind == model.Verbatim {
				tag = "code"
			}
			f.element("<"+tag+">", remarks[i:i+1], "</"+tag+">")
		}
		f.Line("/// </remarks>")
	}
}

func (f file) element(open string, doc model.Doc, end string) {
	doc = slices.Clone(doc)
	for i := range doc {
		doc[i].Spans = slices.Clone(doc[i].Spans)
		for j, span := range doc[i].Spans {
			doc[i].Spans[j].Text = escapeXML(span.Text)
		}
	}
	room := f.Room() - len("/// ")
	lines := slices.Concat([]string{open}, doc.Lines(room, f.mention), []string{end})
	if joined := strings.Join(lines, ""); len(lines) <= 3 && len(joined) <= room {
		lines = []string{joined}
	}
	for _, line := range lines {
		f.Line("%s", strings.TrimSpace("/// "+strings.ReplaceAll(line, glue, " ")))
	}
}

func (f file) mention(ref *model.Ref) string {
	target := typeName(model.Name(ref.Type.Go))
	switch {
	case ref.Param != nil:
		return "<paramref" + glue + `name="` + strings.TrimPrefix(ident(ref.Param.Name), "@") + `"/>`
	case ref.Field != nil:
		target += "." + ref.Field.Name.Pascal()
	case ref.Member != nil && ref.Type.Enum == f.api.Status:
		target = exceptionName(ref.Member)
	case ref.Member != nil:
		target += "." + ref.Member.Short.Pascal()
	case ref.Func != nil:
		target = cref(ref.Func)
	case ref.Type.Kind == model.Ptr:
		return "address"
	case ref.Type.Kind == model.AnyHandle:
		target = publicType(ref.Type)
	}
	return "<see" + glue + `cref="` + target + `"/>`
}

// cref names a call with its parameters, since a partial class may overload it.
func cref(call *model.Func) string {
	name := className(call) + "." + methodName(call)
	if call.Property {
		return name
	}
	return name + "(" + escapeCref(strings.Join(emit.Map(call.Params, paramType), ","+glue)) + ")"
}
