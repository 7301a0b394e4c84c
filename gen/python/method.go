package python

import (
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

type param struct{ name, hint, preset string }

// method writes a function, a method, a property or a constructor.
func (f file) method(call *model.Func) {
	params, args := signature(call)
	for i, p := range params {
		if slices.Contains(sizesOf(call), p.name) {
			params[i].hint = strings.Replace(p.hint, "int", "int | str", 1)
		}
	}
	declared := declare(params)
	name := methodName(call)
	result := returns(emit.Map(publicOutputs(call), func(v *model.Value) string { return hint(v.Type, false) }))
	if constructed(call) != nil {
		name, result = "__init__", "None"
	}
	if call.Owner != nil || constructed(call) != nil {
		declared = slices.Insert(declared, 0, "self")
	}
	if call.Property {
		f.Line("@property")
	}
	f.List("def "+name+"(", declared, ",", ") -> "+result+":")
	f.Indent(func() {
		f.docstring(methodDoc(call))
		for _, size := range sizesOf(call) {
			f.Line("if isinstance(%s, str):\n    %[1]s = parse_option(%[1]s, %[1]q)", size)
		}
		if checksLayout(call) {
			f.Line(`self._layout.check(data, "data", offset is None)`)
		}
		if checksSource(call) {
			f.Line("self._layout.check_source(source)")
		}
		f.gatherOptions(call)
		if !revokes(call) {
			f.body(call, args)
			return
		}
		f.Line("self._ending += 1\ntry:")
		f.Indent(func() {
			f.Line("if self._views:\n    self._views.revoke()")
			f.body(call, args)
		})
		f.Line("finally:\n    self._ending -= 1")
	})
}

func (f file) gatherOptions(call *model.Func) {
	for _, v := range call.Params {
		if s := v.Type.Struct; s != nil && s.Layout == model.Options {
			f.tuple(ident(v.Name)+" = ", emit.Map(s.Fields, func(field *model.Field) string {
				_, arg := optional(ident(field.Name), field.Type)
				return arg
			}))
		}
	}
}

// signature returns the public parameters, and the arguments that they make for the low-level call.
// Options become parameters of their own, and a slice that the call fills is returned instead.
func signature(call *model.Func) (params []param, args []string) {
	if call.Receiver != nil {
		args = append(args, "self")
	}
	for _, v := range call.Params {
		name := ident(v.Name)
		switch t := v.Type; {
		case v.SameLen != nil:
			args = append(args, "len("+ident(v.SameLen.Name)+")")
		case isCount(v):
			params, args = append(params, param{name: name, hint: "int"}), append(args, name)
		case t.Kind == model.StructKind && t.Struct.Layout == model.Options:
			for _, field := range t.Struct.Fields {
				p, _ := optional(ident(field.Name), field.Type)
				params = append(params, p)
			}
			args = append(args, name)
		case isPath(v):
			params, args = append(params, param{name: name, hint: "cv.Path"}), append(args, "cv.path("+name+")")
		case defaultOf(v) != "":
			params, args = append(params, param{name, hint(t, true), defaultOf(v)}), append(args, name)
		case v.Optional || t.Kind == model.Duration:
			p, arg := optional(name, t)
			params, args = append(params, p), append(args, arg)
		default:
			params, args = append(params, param{name: name, hint: hint(t, true)}), append(args, lower(t, name, name))
		}
	}
	return params, args
}

// optional returns a parameter whose default stands for the zero value, and its argument.
func optional(name string, t model.Type) (param, string) {
	p, arg := param{name, hint(t, true) + " | None", "None"}, lower(t, name, name)
	zero := "0"
	switch t.Kind {
	case model.Bool:
		return param{name, "bool", "False"}, arg
	case model.Duration:
		return param{name, hint(t, true), "None"}, arg
	case model.HandleKind, model.AnyHandle, model.CallbackKind:
		return p, arg
	case model.String:
		zero = `""`
	case model.StructKind:
		return param{name: name, hint: hint(t, true)}, arg
	case model.Slice:
		zero = `b""`
	}
	return p, zero + " if " + name + " is None else " + arg
}

// required counts the parameters up to the last that has no default. Only later ones can have one.
func required(params []param) int {
	count := len(params)
	for count > 0 && params[count-1].preset != "" {
		count--
	}
	return count
}

func declare(params []param) []string {
	declared := emit.Map(params, func(p param) string { return p.name + ": " + p.hint })
	for i := required(params); i < len(params); i++ {
		declared[i] += " = " + params[i].preset
	}
	return declared
}

func methodDoc(call *model.Func) model.Doc {
	doc := slices.Clone(call.Doc)
	for _, v := range call.Params {
		switch t := v.Type; {
		case t.Kind == model.Duration:
			doc = doc.Note("In Python, `" + ident(v.Name) + "` is in seconds. None means forever, and a negative number no wait.")
		case t.Kind == model.StructKind && t.Struct.Layout == model.Options:
			for _, field := range t.Struct.Fields {
				if len(field.Doc) > 0 {
					label := model.Span{Text: "`" + ident(field.Name) + "`: "}
					doc = append(doc, model.Block{Kind: model.Item, Spans: append([]model.Span{label}, field.Doc[0].Spans...)})
				}
			}
		}
	}
	if names := sizesOf(call); len(names) > 0 {
		doc = doc.Note("In Python, `" + strings.Join(names, "` and `") + "` may be text, such as \"8GiB\".")
	}
	if checksLayout(call) {
		doc = doc.Note("In Python, data is any C-contiguous object with the buffer protocol, holding bytes or " +
			"elements of this dtype. It must fill the buffer, unless offset is given.")
	}
	if checksSource(call) {
		doc = doc.Note("In Python, the two must have one dtype, unless either holds mere bytes.")
	}
	if call.Blocking {
		doc = doc.Note("May block, without holding the GIL.")
	}
	return doc
}

func (f file) body(call *model.Func, args []string) {
	invoke := func(before string) { f.List(before+"_calls."+callName(call)+"(", args, ",", ")") }
	if constructed(call) != nil {
		invoke("self._handle = ")
		f.Line("self._owned = True")
		return
	}

	outputs, own := call.Outputs(), ownershipOf(call)
	var locals, raised, ended []string
	for _, name := range own.replaced {
		ended = append(ended, name+"._owned = False")
	}
	for _, name := range own.ended {
		ended = append(ended, name+"._owned, "+name+"._parents = False, ()")
	}
	for _, v := range outputs {
		locals = append(locals, "c_"+v.C)
		raised = append(raised, output(call, v, len(own.parents) > 0))
	}

	switch {
	case len(outputs) == 0:
		invoke("")
	case slices.Equal(locals, raised) && len(ended) == 0:
		invoke("return ")
		return
	default:
		invoke(strings.Join(locals, ", ") + " = ")
	}
	for _, line := range ended {
		f.Line("%s", line)
	}
	undo := emit.Map(ownedOutputs(call), func(v *model.Value) string {
		if v.Type.Kind == model.Slice {
			return "_calls._library.discard(*c_" + v.C + ")"
		}
		return "_calls._library.discard(c_" + v.C + ")"
	})
	f.undoing(undo, func() {
		if len(own.parents) > 0 {
			f.tuple("parents = ", lineage(call, own.parents))
		}
		f.returning(raised)
	})
}

// output spells the public value of something that the low-level call returned.
func output(call *model.Func, v *model.Value, hasParents bool) string {
	if narrow(v.Type) != v.Type {
		return each("item[0]", "c_"+v.C)
	}
	if v.Type.Kind == model.StructKind && v.Type.Struct.HasHandles() && call.Receiver != nil {
		return v.Type.Go + "._lift(c_" + v.C + ", self)"
	}
	adoption := ""
	if hasParents {
		adoption = ", parents"
	}
	if h := item(v.Type).Handle; h != nil && !owns(call, h) {
		adoption += ", owned=False"
	}
	if grantsWriting(call) {
		adoption += ", writable=True"
	}
	return raise(v.Type, "c_"+v.C, adoption)
}

// lineage spells the parents, and then the parents of each.
func lineage(call *model.Func, parents []*model.Value) []string {
	names := emit.Map(parents, func(v *model.Value) string { return inputName(call, v) })
	for i, v := range parents {
		if v.Type.Kind == model.HandleKind && !v.Optional {
			names = append(names, names[i]+"._parents")
		} else {
			names = append(names, "getattr("+names[i]+`, "_parents", ())`)
		}
	}
	return names
}
