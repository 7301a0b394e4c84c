package model

import (
	"go/ast"
	"slices"
	"strings"
)

// directives maps each directive of a declaration to the names that follow it.
type directives map[string][]string

var (
	flagDirectives  = []string{"go-only", "destructor", "blocking", "property", "borrowed", "vouched", "queued"}
	valueDirectives = []string{"parent", "consumes", "optional", "out", "foreign"}
)

func (d directives) has(name string) bool {
	_, ok := d[name]
	return ok
}

func (l *loader) directives(docs ...*ast.CommentGroup) directives {
	found := directives{}
	for _, doc := range docs {
		if doc == nil {
			continue
		}
		for _, line := range doc.List {
			text, ok := strings.CutPrefix(line.Text, "//gpupool:")
			if !ok {
				continue
			}
			name, rest, _ := strings.Cut(text, " ")
			names := strings.Fields(rest)
			switch {
			case slices.Contains(valueDirectives, name):
				if len(names) == 0 {
					l.errorf(line.Pos(), "//gpupool:%s needs the name of a parameter", name)
				}
			case !slices.Contains(flagDirectives, name):
				l.errorf(line.Pos(), "unknown directive //gpupool:%s", name)
			case len(names) > 0:
				l.errorf(line.Pos(), "//gpupool:%s takes no names", name)
			}
			found[name] = append(found[name], names...)
		}
	}
	return found
}
