// Command fuzz prints calls.h for the fuzzer in c/: for each call of the API, a function that makes
// it with drawn arguments. A new call is so fuzzed with no edit here.
package main

import (
	"fmt"
	"log"
	"strings"

	"github.com/gpupool/gpupool/bindings/internal/cgen"
	"github.com/gpupool/gpupool/gen/model"
)

func main() {
	log.SetFlags(0)
	calls, err := cgen.Calls()
	if err != nil {
		log.Fatal(err)
	}
	var table strings.Builder
	for _, call := range calls {
		if call.Name == "Quiesce" { // it would end all callbacks; the exit handler calls it
			continue
		}
		printCall(call)
		fmt.Fprintf(&table, "  {%q, call_%[1]s, %t},\n", call.C, endsAHandle(call))
	}
	fmt.Printf("static const struct call calls[] = {\n%s};\n", &table)
}

func endsAHandle(call *model.Func) bool {
	return call.Destructor || !call.Fallible || call.Receiver != nil && call.Receiver.Consumed
}

// printCall declares each argument in turn, since some draws depend on earlier ones.
func printCall(call *model.Func) {
	fmt.Printf("static gpupool_status call_%s(void) {\n", call.C)
	for _, p := range call.CParams {
		fmt.Printf("  %s = %s;\n", model.Declare(p.CType(), p.Name), argument(call, p))
		if p.Role == model.SliceData && !p.Value.Out && !p.Value.Type.IsBytes() {
			elem := *p.Value.Type.Elem
			fmt.Printf("  for (int i = 0; %s && i < MAX_ELEMENTS; i++) ((%s *)%[1]s)[i] = %[3]s;\n", p.Name, elem.C(), value(elem, ""))
		}
	}
	made := fmt.Sprintf("%s(%s)", call.C, cgen.List(call, func(p model.CParam) string { return p.Name }))
	if !call.Fallible {
		made = "(" + made + ", GPUPOOL_OK)"
	}
	fmt.Printf("  gpupool_status status = %s;\n  if (status != GPUPOOL_OK) return status;\n", made)
	for _, p := range call.CParams {
		printKeep(p)
	}
	fmt.Print("  return status;\n}\n\n")
}

func argument(call *model.Func, p model.CParam) string {
	t := p.Value.Type
	switch p.Role {
	case model.ByValue:
		if p.Value == call.Receiver {
			return fmt.Sprintf("draw_receiver(%q)", t.C())
		}
		if call.Name == "Wrap" && t.Kind == model.Ptr {
			return "draw_lent_memory()"
		}
		return value(t, p.Name)
	case model.OptionsPtr:
		return fmt.Sprintf("draw_sized(&%s, sizeof(%s))", value(t, ""), t.C())
	case model.ResultPtr:
		if t.Kind == model.StructKind && t.Struct.Layout == model.Result {
			return fmt.Sprintf("draw_sized(&(%s){0}, sizeof(%[1]s))", t.C())
		}
		return fmt.Sprintf("draw_room(sizeof(%s))", t.C())
	case model.SliceData:
		if t.IsBytes() {
			return "draw_bytes()"
		}
		return fmt.Sprintf("draw_room(MAX_ELEMENTS * sizeof(%s))", t.C())
	case model.SliceLen:
		if t.IsBytes() {
			return "draw_byte_count()"
		}
		return "draw_length()"
	case model.DestroyParam:
		return "draw_destroy()"
	default:
		return "NULL"
	}
}

// value is an expression that draws a value. A few names say which values make sense.
func value(t model.Type, name string) string {
	switch t.Kind {
	case model.HandleKind:
		return fmt.Sprintf("draw_handle(%q)", t.C())
	case model.AnyHandle:
		return "draw_handle(NULL)"
	case model.Bool:
		return "draw_bool()"
	case model.EnumKind:
		return fmt.Sprintf("draw_enum(%d)", t.Enum.Members[len(t.Enum.Members)-1].Value)
	case model.Ptr:
		return "draw_address()"
	case model.Uintptr:
		return fmt.Sprintf("draw_cuda_handle(%q)", name)
	case model.Duration:
		return "draw_timeout()"
	case model.String:
		return fmt.Sprintf("draw_string(%q)", name)
	case model.CallbackKind:
		return fmt.Sprintf("draw_wild() ? NULL : on_%s", t.C())
	case model.StructKind:
		var fields []string
		for _, field := range t.Struct.Fields {
			fields = append(fields, fmt.Sprintf(".%s = %s", field.C, value(field.Type, field.C)))
		}
		return fmt.Sprintf("(%s){%s}", t.C(), strings.Join(fields, ", "))
	default:
		return fmt.Sprintf("draw_number(%q)", name)
	}
}

// printKeep hands what a call returned to later calls.
func printKeep(p model.CParam) {
	t, count := p.Value.Type, "1"
	if p.Role == model.SliceData && p.Value.Out {
		t, count = *t.Elem, p.Name+"_len"
	} else if p.Role != model.ResultPtr {
		return
	}
	switch t.Kind {
	case model.HandleKind:
		fmt.Printf("  for (size_t i = 0; i < %s; i++) keep_handle(%q, %s[i]);\n", count, t.C(), p.Name)
	case model.Ptr:
		fmt.Printf("  for (size_t i = 0; i < %s; i++) keep_address(%s[i]);\n", count, p.Name)
	case model.OwnedString:
		fmt.Printf("  gpupool_string_free(*%s);\n", p.Name)
	}
}
