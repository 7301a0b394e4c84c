package csharp

import (
	"fmt"
	"strings"

	"github.com/gpupool/gpupool/gen/model"
)

// A body is the parts of one method, in the order in which they run.
type body struct {
	call *model.Func

	checks  []string
	setUp   []string
	pins    []string // `fixed` statements around the call
	pinned  []string // statements that need the pins
	args    []string
	after   []string
	results []string
}

func add(list *[]string, format string, args ...any) {
	*list = append(*list, fmt.Sprintf(format, args...))
}

func plan(call *model.Func) *body {
	b := &body{call: call}
	for _, v := range call.Inputs() {
		b.input(v)
	}
	for _, v := range call.Results {
		b.result(v)
	}
	return b
}

func (b *body) name(v *model.Value) string {
	if v == b.call.Receiver {
		return "this"
	}
	return ident(v.Name)
}

func (b *body) input(v *model.Value) {
	name, t := b.name(v), v.Type
	if isReference(t) && !v.Optional && v != b.call.Receiver {
		add(&b.checks, "ArgumentNullException.ThrowIfNull(%s);", name)
	}
	switch {
	case t.Kind == model.Slice:
		b.slice(v)
	case t.Kind == model.String:
		b.args = append(b.args, b.pinString(local(v.Name), name))
	case t.Kind == model.CallbackKind:
		b.callback(v)
	case t.Kind == model.StructKind && t.Struct.Layout == model.Options:
		b.options(v)
	default:
		b.args = append(b.args, strings.TrimPrefix(lower(t, name, v.Optional), "this."))
	}

	switch ends := v.Consumed || v == b.call.Receiver && b.call.Destructor || b.call.Name == "Discard"; {
	case ends && v.Optional:
		add(&b.after, "%s?.MarkEnded();", name)
	case ends:
		b.after = append(b.after, strings.TrimPrefix(name+".MarkEnded();", "this."))
	default:
		b.after = append(b.after, keepAlive(t, name)...)
	}
}

func (b *body) pinString(pointer, value string) string {
	add(&b.pins, "fixed (byte* %s = Marshalling.ToUtf8(%s))", pointer, value)
	return pointer
}

func (b *body) options(v *model.Value) {
	var pointers []string
	for _, field := range stringFields(v.Type.Struct) {
		pointers = append(pointers, b.pinString(local(v.Name+field.Name), ident(v.Name)+"."+field.Name.Pascal()))
	}
	add(&b.pinned, "var %s = %s.ToNative(%s);", local(v.Name), ident(v.Name), strings.Join(pointers, ", "))
	add(&b.args, "&%s", local(v.Name))
}

// callback retains the delegate among the arguments, after all that can throw.
func (b *body) callback(v *model.Value) {
	name := ident(v.Name)
	run := "&Callbacks.Run" + publicType(v.Type)
	if v.Optional {
		run = name + " is null ? null : " + run
	}
	b.args = append(b.args, run, "Callbacks.Retain("+name+")", "&Callbacks.Release")
}

func (b *body) slice(v *model.Value) {
	name, element := ident(v.Name), *v.Type.Elem
	pointer, span := v.Name.Camel()+"Pointer", name
	spelled, length := nativeType(element), "(nuint)"+name+".Length"
	switch {
	case v.Type.IsBytes():
		spelled, length = "T", length+" * (nuint)sizeof(T)"
	case !isBlittable(element):
		span = local(v.Name)
		b.convertSlice(v, span)
	}
	add(&b.pins, "fixed (%s* %s = %s)", spelled, pointer, span)
	b.args = append(b.args, pointer, length)
}

// convertSlice makes a native copy of a slice, on the stack if it is short.
func (b *body) convertSlice(v *model.Value, span string) {
	name, element := ident(v.Name), *v.Type.Elem
	each := func(list *[]string, statements ...string) {
		if len(statements) > 0 {
			add(list, "for (int i = 0; i < %s.Length; i++)\n{\n    %s\n}", name, strings.Join(statements, "\n    "))
		}
	}
	add(&b.setUp, `Span<%[1]s> %[2]s = %[3]s.Length <= Marshalling.MostOnStack
    ? stackalloc %[1]s[%[3]s.Length]
    : new %[1]s[%[3]s.Length];`, nativeType(element), span, name)
	if v.Out {
		add(&b.setUp, "%s.Clear();", span)
		each(&b.after, name+"[i] = "+raise(element, span+"[i]", b.ownership(element))+";")
		return
	}
	each(&b.setUp, span+"[i] = "+lower(element, name+"[i]", true)+";")
	each(&b.after, keepAlive(element, name+"[i]")...)
}

func (b *body) result(v *model.Value) {
	name, t := local(v.Name), nativeType(v.Type)
	if v.Name == "out" {
		name = "result"
	}
	if v.Type.Kind == model.StructKind && v.Type.Struct.Layout == model.Result {
		add(&b.setUp, "var %s = new %s { StructSize = (nuint)sizeof(%[2]s) };", name, t)
	} else {
		add(&b.setUp, "%s %s;", t, name)
	}
	add(&b.args, "&%s", name)
	switch {
	case isConstructor(b.call):
	case v.Type.Kind == model.StructKind && v.Type.Struct.HasHandles() && b.call.Receiver != nil:
		name = raise(v.Type, name+", this", "") // what it names lives as long as the object that was asked
	default:
		name = raise(v.Type, name, b.ownership(v.Type))
	}
	b.results = append(b.results, name)
}

// ownership returns the arguments that say who finalizes a returned handle, and what it keeps alive.
func (b *body) ownership(t model.Type) string {
	h := t.Handle
	owned := h != nil && h.Destructor != nil && !h.HoldsCallback && !b.call.Borrowed
	var parents []string
	for _, v := range b.call.Inputs() {
		switch {
		case v.Parent && v.Type.Kind == model.Slice:
			parents = append(parents, b.name(v)+".ToArray()")
		case v.Parent || v.Consumed: // what a consumed handle kept alive, its successors need too
			parents = append(parents, b.name(v))
		}
	}
	if len(parents) > 2 {
		parents = []string{tuple(parents)}
	}
	return strings.Join(append([]string{fmt.Sprint("owned: ", owned)}, parents...), ", ")
}
