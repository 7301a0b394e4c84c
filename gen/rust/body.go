package rust

import (
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/emit"
	"github.com/gpupool/gpupool/gen/model"
)

func (c call) body() {
	if len(c.consumed()) == 0 {
		c.attempt()
		return
	}
	c.Line("let outcome = (|| {")
	c.Indent(c.attempt)
	c.Line("})();")
	c.Line("Refused::on_error(outcome, %s)", tuple(emit.Map(c.consumed(), c.name)))
}

// attempt converts the arguments, makes the call and converts the results.
func (c call) attempt() {
	c.Line("let library = sys::library()?;")
	for _, v := range c.Params {
		c.prepare(v)
	}
	// These come last: once a closure is boxed, only the call can free it.
	for _, v := range c.Params {
		if v.Type.Kind == model.CallbackKind {
			c.box(v)
		}
	}
	for _, v := range c.Results {
		c.declareResult(v)
	}
	if c.Destructor {
		c.Line("self.0.disown();")
	}

	open, end := "let status = unsafe {", "};"
	if !c.Fallible {
		open = "unsafe {"
	}
	args := emit.Map(c.CParams, c.argument)
	if line := open + " (library." + c.C + ")(" + strings.Join(args, ", ") + ") " + end; len(line) <= c.Room() {
		c.Line("%s", line)
	} else {
		c.Line("%s", open)
		c.Indent(func() { c.List("(library."+c.C+")(", args, ",", ")") })
		c.Line("%s", end)
	}

	if c.Fallible && len(c.results())+len(c.consumed()) == 0 {
		c.Line("check(status)")
		return
	}
	if c.Fallible {
		c.Line("check(status)?;")
	}
	for _, v := range c.consumed() {
		c.Line("%s.0.disown();", c.name(v))
	}
	c.Line("Ok(%s)", tuple(emit.Map(c.results(), c.result)))
}

func (c call) prepare(v *model.Value) {
	name, t := c.name(v), v.Type
	converted := name
	switch {
	case returnsVec(v):
		c.Line("let mut %s = vec![sys::%s(0); %s.len()];", name, t.C(), c.name(v.SameLen))
	case t.Kind == model.HandleKind:
		if v.Optional && !v.Consumed {
			converted += ".into()"
		}
	case t.Kind == model.Duration:
		converted = toC(t, name+".into()", name)
	case isLayout(t, model.Options):
		converted += ".to_sys()?"
	case isLayout(t, model.Plain):
		converted += ".to_sys()"
	default:
		converted = toC(t, name, name)
	}
	if converted != name {
		c.Line("let %s = %s;", name, converted)
	}
}

func (c call) box(v *model.Value) {
	name, closure := c.name(v), c.name(v)
	if !v.Optional {
		closure = "Some(" + name + ")"
	}
	c.Line("let %s = %s(%s);", name, lend(v.Type.Callback), closure)
}

func (c call) declareResult(v *model.Value) {
	name, t := escape(v.C), v.Type
	switch t.Kind {
	case model.OwnedString:
		c.Line("let mut %s = std::ptr::null_mut();", name)
	case model.StructKind:
		c.Line("let mut %s: sys::%s = unsafe { std::mem::zeroed() };", name, t.C())
		if t.Struct.Layout == model.Result {
			c.Line("%[1]s.struct_size = size_of_val(&%[1]s);", name)
		}
	default:
		c.Line("let mut %s = Default::default();", name)
	}
}

func (c call) argument(p model.CParam) string {
	v := p.Value
	name := c.name(v)
	switch {
	case p.Role == model.ResultPtr:
		return "&mut " + escape(v.C)
	case p.Role == model.OptionsPtr:
		return "&" + name
	case p.Role == model.SliceData && v.Out:
		return name + ".as_mut_ptr().cast()"
	case p.Role == model.SliceData:
		return name + ".as_ptr().cast()"
	case p.Role == model.SliceLen:
		return name + ".len()"
	case p.Role == model.UserData:
		return name + ".data"
	case p.Role == model.DestroyParam:
		return name + ".destroy"
	case v.Type.Kind == model.CallbackKind:
		return name + ".run"
	case v.Type.Kind == model.String:
		return name + ".as_ptr()"
	case v.Type.Kind == model.AnyHandle:
		return name + ".into_raw().into()"
	case v.Type.Kind == model.HandleKind && v.Optional && !v.Consumed:
		return name + ".map(Handle::as_raw).unwrap_or_default()"
	case v.Type.Kind == model.HandleKind:
		return name + ".as_raw()"
	default:
		return name
	}
}

func (c call) result(v *model.Value) string {
	h := element(v.Type).Handle
	if h == nil {
		return fromC(v.Type, escape(v.C))
	}
	wrap := h.Name.Pascal() + "::owning("
	if c.Borrowed {
		wrap = h.Name.Pascal() + "::naming("
	}
	if v.Out {
		return c.name(v) + ".into_iter().map(|raw| " + wrap + "raw, " + c.kept(h) + ")).collect()"
	}
	return wrap + escape(v.C) + ", " + c.kept(h) + ")"
}

// kept is what a returned handle keeps alive. A borrower needs no count on its parents, but it can
// be forgotten, so it keeps whatever foreign object stands behind them.
func (c call) kept(child *model.Handle) string {
	var keeps []string
	for _, v := range c.Inputs() {
		isParent := slices.Contains(parents(c.Func), v)
		var method string
		switch h := v.Type.Handle; {
		case isParent && (borrows(h) || borrows(child) && c.shared[h]):
			method = "foreign"
		case isParent && c.shared[h]:
			method = "keep"
		case !borrows(child) && v.Consumed:
			method = "kept"
		default:
			continue
		}
		if v.Optional && !v.Consumed {
			keeps = append(keeps, c.name(v)+".map_or(Keep::NOTHING, |parent| parent.0."+method+"())")
		} else {
			keeps = append(keeps, c.name(v)+".0."+method+"()")
		}
	}
	if len(keeps) == 0 {
		return "Keep::NOTHING"
	}
	kept := keeps[0]
	for _, next := range keeps[1:] {
		kept += ".and(" + next + ")"
	}
	return kept
}
