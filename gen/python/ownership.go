package python

import (
	"slices"

	"github.com/gpupool/gpupool/gen/model"
)

// ownership is what a successful call does to its arguments, by name, with self for the receiver.
type ownership struct {
	// The handles that it returns keep these alive, and what these keep alive at that moment: a parent
	// lets go of its own when it ends, and its children may need them longer.
	parents  []*model.Value
	replaced []string // ended, but what they keep alive their successors need too
	ended    []string
}

func ownershipOf(call *model.Func) (own ownership) {
	hasOutputs := len(call.Outputs()) > 0
	for _, v := range call.Inputs() {
		name := inputName(call, v)
		if v.Parent || v.Consumed && hasOutputs {
			own.parents = append(own.parents, v)
		}
		switch {
		case v.Consumed && hasOutputs:
			own.replaced = append(own.replaced, name)
		case v.Consumed || v == call.Receiver && call.Destructor:
			own.ended = append(own.ended, name)
		}
	}
	return own
}

func inputName(call *model.Func, v *model.Value) string {
	if v == call.Receiver {
		return "self"
	}
	return ident(v.Name)
}

// owns reports whether dropping the object for a handle that the call returns ends the handle.
func owns(call *model.Func, h *model.Handle) bool {
	return !call.Borrowed && !h.HoldsCallback && h.Destructor != nil
}

// ownedOutputs returns the handles, and lists of them, that leak unless an object adopts them.
func ownedOutputs(call *model.Func) []*model.Value {
	return slices.DeleteFunc(call.Outputs(), func(v *model.Value) bool {
		h := item(v.Type).Handle
		return h == nil || !owns(call, h)
	})
}
