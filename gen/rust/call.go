package rust

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

// A call writes one function of the safe layer.
type call struct {
	writer
	*model.Func
	shared map[*model.Handle]bool
}

func (c call) write() {
	isOptions := func(v *model.Value) bool { return isLayout(v.Type, model.Options) }
	name, doc := callName(c.Func), c.Doc
	if slices.ContainsFunc(c.Params, isOptions) && !isRespelled(c.Func) {
		c.signature(c.Doc, name, slices.DeleteFunc(c.params(), isOptions))
		c.block("", func() { c.forward(name+"_with", isOptions) })
		c.Line("")
		doc = model.Doc{}.Note(link(&model.Ref{Func: c.Func}) + " with options.")
		name += "_with"
	}
	c.signature(doc, name, c.params())
	c.block("", c.body)
}

// returnsVec reports whether the parameter is filled with handles, which Rust returns instead.
func returnsVec(v *model.Value) bool { return v.Out && v.Type.Elem.Kind == model.HandleKind }

func (c call) params() []*model.Value { return slices.DeleteFunc(slices.Clone(c.Params), returnsVec) }

func (c call) results() []*model.Value {
	return slices.DeleteFunc(c.Outputs(), func(v *model.Value) bool { return v.Out && !returnsVec(v) })
}

func (c call) name(v *model.Value) string {
	if v == c.Receiver {
		return "self"
	}
	return ident(v.Name)
}

// consumed returns the handles that a failed call gives back.
func (c call) consumed() []*model.Value {
	return slices.DeleteFunc(slices.Clone(c.Inputs()), func(v *model.Value) bool { return !v.Consumed })
}

// lenders returns the parents that the result borrows.
func (c call) lenders() []*model.Value {
	for _, v := range c.results() {
		if h := element(v.Type).Handle; h != nil && borrows(h) {
			return parents(c.Func)
		}
	}
	return nil
}

// lifetime is that of the result's borrow.
func (c call) lifetime() string {
	switch lenders := c.lenders(); {
	case len(lenders) == 0:
		return "'static"
	case len(lenders) == 1 && lenders[0] == c.Receiver:
		return "'_"
	default:
		return "'a"
	}
}

func (c call) promise() string {
	var read []model.Type
	for _, v := range c.Params {
		if !v.Out {
			read = append(read, v.Type)
		}
	}
	return promise(c.C, read...)
}

func (c call) signature(doc model.Doc, name string, params []*model.Value) {
	if c.Blocking {
		doc = doc.Note("It may block the thread.")
	}
	if c.Borrowed {
		doc = doc.Note("Dropping the result does not end it.")
	}
	doc, keyword := withSafety(doc, c.promise())
	c.doc(doc)

	var lifetimes, list []string
	if c.lifetime() == "'a" {
		lifetimes = append(lifetimes, "'a")
	}
	if slices.ContainsFunc(params, func(v *model.Value) bool { return strings.Contains(c.paramType(v), "'h") }) {
		lifetimes = append(lifetimes, "'h")
	}
	if len(lifetimes) > 0 {
		name += "<" + strings.Join(lifetimes, ", ") + ">"
	}
	if c.Receiver != nil {
		list = append(list, c.reference(c.Receiver)+"self")
	}
	for _, v := range params {
		list = append(list, c.name(v)+": "+c.paramType(v))
	}
	c.Line("#[inline]")
	c.List("pub "+keyword+" "+name+"(", list, ",", ") -> "+c.resultType()+" {")
}

// reference is how a handle is taken: by value if the call ends it.
func (c call) reference(v *model.Value) string {
	switch {
	case v.Consumed || c.Destructor:
		return ""
	case c.lifetime() == "'a" && slices.Contains(c.lenders(), v):
		return "&'a "
	case v == c.Receiver && slices.Contains(exclusive, c.C):
		return "&mut "
	case v.Optional:
		return "&'h "
	default:
		return "&"
	}
}

func (c call) paramType(v *model.Value) string {
	switch t := v.Type; {
	case t.Kind == model.HandleKind && v.Optional && !v.Consumed:
		return "impl Into<Option<" + c.reference(v) + handleType(t.Handle, "'h") + ">>"
	case t.Kind == model.HandleKind:
		return c.reference(v) + handleType(t.Handle, "'_")
	case t.Kind == model.AnyHandle:
		return "impl Handle"
	case t.Kind == model.Duration:
		return "impl Into<" + valueType(t) + ">"
	case t.Kind == model.Slice && v.Out:
		return "&mut [" + inPlaceType(*t.Elem) + "]"
	case t.Kind == model.Slice:
		return "&[" + inPlaceType(*t.Elem) + "]"
	case t.Kind == model.CallbackKind && v.Optional:
		return "Option<" + typeName(t) + ">"
	case t.Kind == model.CallbackKind:
		return "impl " + closure(t.Callback)
	case isLayout(t, model.Options):
		return "&" + typeName(t)
	default:
		return valueType(t)
	}
}

func (c call) resultType() string {
	results := tuple(emit.Map(c.results(), func(v *model.Value) string {
		switch {
		case returnsVec(v):
			return "Vec<" + handleType(v.Type.Elem.Handle, c.lifetime()) + ">"
		case v.Type.Kind == model.HandleKind:
			return handleType(v.Type.Handle, c.lifetime())
		default:
			return valueType(v.Type)
		}
	}))
	if len(c.consumed()) == 0 {
		return "Result<" + results + ">"
	}
	given := tuple(emit.Map(c.consumed(), func(v *model.Value) string {
		if v == c.Receiver {
			return "Self"
		}
		return c.paramType(v)
	}))
	return fmt.Sprintf("Result<%s, Refused<%s>>", results, given)
}

// forward calls the form that takes options, with the defaults.
func (c call) forward(name string, isOptions func(*model.Value) bool) {
	args := emit.Map(c.params(), func(v *model.Value) string {
		if isOptions(v) {
			return "&" + typeName(v.Type) + "::new()"
		}
		return c.name(v)
	})
	if c.Receiver != nil {
		name = "self." + name
	} else if home(c.Func) != nil {
		name = "Self::" + name
	}
	if c.promise() == "" {
		c.List(name+"(", args, ",", ")")
	} else {
		c.List("unsafe { "+name+"(", args, ",", ") }")
	}
}
