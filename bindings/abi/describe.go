package main

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

var (
	callPattern  = regexp.MustCompile(`(?m)^\w[\w ]*[ *](gpupool_\w+)\(`)
	macroPattern = regexp.MustCompile(`(?m)^#define (GPUPOOL_\w+) (.+)$`)
)

// describe compiles the header and reads its facts from the debug information.
func describe(header string) (facts, error) {
	text, err := os.ReadFile(header)
	if err != nil {
		return nil, err
	}
	f, source := facts{}, string(text)
	for _, match := range macroPattern.FindAllStringSubmatch(source, -1) {
		f["constant "+match[1]] = match[2]
	}
	// A prototype leaves no debug information, but a type made from it does.
	for _, match := range callPattern.FindAllStringSubmatch(source, -1) {
		source += fmt.Sprintf("typedef __typeof__(%s) call_%[1]s;\n", match[1])
	}
	data, err := compile(source)
	if err != nil {
		return nil, err
	}
	for reader := data.Reader(); ; {
		entry, err := reader.Next()
		if entry == nil {
			return f, err
		}
		if entry.Tag == dwarf.TagTypedef || entry.Tag == dwarf.TagEnumerationType {
			t, err := data.Type(entry.Offset)
			if err != nil {
				return nil, err
			}
			f.add(t)
		}
	}
}

func compile(source string) (*dwarf.Data, error) {
	directory, err := os.MkdirTemp("", "abi")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(directory)
	object := filepath.Join(directory, "header.o")
	cc := exec.Command("cc", "-g", "-fno-eliminate-unused-debug-types", "-c", "-xc", "-", "-o", object)
	cc.Stdin = strings.NewReader(source)
	if output, err := cc.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compiling the header: %w\n%s", err, output)
	}
	file, err := elf.Open(object)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return file.DWARF()
}

func (f facts) add(t dwarf.Type) {
	switch t := t.(type) {
	case *dwarf.EnumType:
		for _, member := range t.Val {
			f["constant "+member.Name] = fmt.Sprint(member.Val)
		}
	case *dwarf.TypedefType:
		if call, ok := strings.CutPrefix(t.Name, "call_"); ok {
			f["call "+call] = t.Type.String()
		} else if strings.HasPrefix(t.Name, "gpupool_") {
			f.addNamed(t)
		}
	}
}

func (f facts) addNamed(t *dwarf.TypedefType) {
	record, ok := t.Type.(*dwarf.StructType)
	if !ok {
		f["type "+t.Name] = t.Type.String()
		return
	}
	f["size "+t.Name] = fmt.Sprint(record.Size())
	for _, field := range record.Field {
		f["field "+t.Name+"."+field.Name] = fmt.Sprintf("%d %s", field.ByteOffset, field.Type)
	}
}
