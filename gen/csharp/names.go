package csharp

import (
	"cmp"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/gen/model"
)

const functionsClass = "Gpu"

// The names that System and its common namespaces already have.
var systemNames = strings.Fields(`Array Buffer Index Memory Module Range Span Stream Task Transaction Type`)

// The words of C# that Go allows as names.
var keywords = strings.Fields(`abstract as base bool byte catch char checked class decimal delegate do
	double enum event explicit extern false finally fixed float foreach implicit in int internal is lock
	long namespace new null object operator override params private protected public readonly ref sbyte
	sealed short sizeof stackalloc static string this throw true try typeof uint ulong unchecked unsafe
	ushort using virtual void volatile while`)

func typeName(n model.Name) string {
	if slices.Contains(systemNames, n.Pascal()) {
		return "Gpu" + n.Pascal()
	}
	return n.Pascal()
}

func exceptionName(m *model.Member) string { return "Gpu" + m.Short.Pascal() + "Exception" }

func className(call *model.Func) string {
	if h := home(call); h != nil {
		return typeName(h.Name)
	}
	return functionsClass
}

func methodName(call *model.Func) string {
	switch name := call.Name.Pascal(); {
	case isConstructor(call):
		return className(call)
	case call.Opens: // Pool.Default, not Pool.DefaultPool
		return cmp.Or(strings.TrimSuffix(name, home(call).Name.Pascal()), "New"+name)
	case name == className(call): // which no member may be
		return "New" + name
	default:
		return name
	}
}

// ident names a parameter.
func ident(n model.Name) string {
	switch s := n.Camel(); {
	case s == "out":
		return "destination"
	case slices.Contains(keywords, s):
		return "@" + s
	default:
		return s
	}
}

// local names the variable that holds a value in its native form.
func local(n model.Name) string { return "native" + n.Pascal() }
