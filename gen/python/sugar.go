package python

import (
	"slices"

	"github.com/gpupool/gpupool/gen/model"
)

// sugared lists the handles whose public class is written by hand, as a subclass of the generated
// NAMEBase. The methods listed are given another signature there, so their generated form is private.
var sugared = map[model.Name][]model.Name{
	"Pool":        {"Alloc", "AllocPartitioned", "Wrap", "WrapStream", "LoadModule"},
	"Stream":      {"Guard"},
	"Fence":       {},
	"Buffer":      {"Upload", "Download", "Fill", "FillRange", "Partition"},
	"Guard":       {},
	"Partitioned": {},
	"Transaction": {"Alloc"},
	"Scope":       {"Alloc"},
	"Arena":       {"Alloc"},
	"Kernel":      {},
}

// defaults overrides the zero value as the default of parameters, by name.
var defaults = map[model.Name]string{"device": `"auto"`, "align": "0"}

func className(h *model.Handle) string {
	if _, ok := sugared[h.Name]; ok {
		return string(h.Name) + "Base"
	}
	return string(h.Name)
}

func methodName(f *model.Func) string {
	if f.Owner != nil && slices.Contains(sugared[f.Owner.Name], f.Name) {
		return "_" + ident(f.Name)
	}
	return ident(f.Name)
}
