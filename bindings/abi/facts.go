package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// facts say what each name of the ABI is:
//
//	call gpupool_pool_trim: func(gpupool_pool) gpupool_status
//	type gpupool_ptr: uint64_t
//	size gpupool_range: 16
//	field gpupool_range.count: 8 int64_t
//	constant GPUPOOL_OK: 0
type facts map[string]string

const version = "constant GPUPOOL_ABI_VERSION"

func parseFacts(text string) facts {
	f := facts{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ": ")
		f[name] = value
	}
	return f
}

func (f facts) String() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(f)) {
		fmt.Fprintf(&text, "%s: %s\n", name, f[name])
	}
	return text.String()
}

// breaks lists the changes that a program built before would not survive.
func breaks(before, now facts) (broken []string) {
	for name, was := range before {
		is, exists := now[name]
		record, isSize := strings.CutPrefix(name, "size ")
		switch {
		case !exists:
			broken = append(broken, name+" is gone")
		case is != was && (!isSize || !before.canGrow(record)):
			broken = append(broken, fmt.Sprintf("%s was %s, and is %s", name, was, is))
		}
	}
	for name, is := range now {
		field, isField := strings.CutPrefix(name, "field ")
		record, _, _ := strings.Cut(field, ".")
		if isField && before[name] == "" && leadingNumber(is) < leadingNumber(before["size "+record]) {
			broken = append(broken, name+" lies where older programs have another field or padding")
		}
	}
	slices.Sort(broken)
	return broken
}

func (f facts) canGrow(record string) bool { return f["field "+record+".struct_size"] != "" }

// leadingNumber is a size or an offset, or zero for a fact that is missing.
func leadingNumber(value string) (n int) {
	_, _ = fmt.Sscan(value, &n)
	return n
}
