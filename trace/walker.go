package trace

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	"github.com/nlpodyssey/gopickle/types"
)

// walker takes typed values out of a decoded pickle. It keeps its first error, and gives zero
// values from then on.
//
// A small pickle can name one large list any number of times, so each item that the walker
// hands out or looks at uses up a step.
type walker struct {
	steps  int
	err    error
	stacks map[*types.List]string
	frames map[*types.Dict]frame
}

func newWalker(fileBytes int) *walker {
	const stepsPerByte = 8
	return &walker{steps: stepsPerByte * fileBytes, stacks: map[*types.List]string{}, frames: map[*types.Dict]frame{}}
}

func (w *walker) fail(format string, args ...any) {
	if w.err == nil {
		w.err = fmt.Errorf(format, args...)
	}
}

func (w *walker) spend(steps int) bool {
	if w.steps -= steps; w.steps < 0 && w.err == nil {
		w.err = errors.New("the pickle repeats its parts far more often than a snapshot does")
	}
	return w.err == nil
}

// field returns nil for a key that is absent.
func (w *walker) field(object any, key string) any {
	dict, ok := object.(*types.Dict)
	if !ok {
		w.fail("expected a dictionary with %q", key)
		return nil
	}
	for _, entry := range *dict {
		if !w.spend(1) {
			break
		}
		if entry.Key == key {
			return entry.Value
		}
	}
	return nil
}

func (w *walker) number(object any, key string) int {
	n, ok := w.field(object, key).(int)
	if !ok || n < 0 {
		w.fail("%q is missing, or is not a whole number from 0 to 2^63", key)
		return 0
	}
	return n
}

func (w *walker) numberOr(object any, key string, otherwise int) int {
	if w.field(object, key) == nil {
		return otherwise
	}
	return w.number(object, key)
}

func (w *walker) text(object any, key string) string {
	s, ok := w.field(object, key).(string)
	if !ok {
		w.fail("%q is missing, or is not a string", key)
	}
	return s
}

func (w *walker) items(value any, name string) []any {
	list, ok := value.(*types.List)
	if !ok {
		w.fail("%q is missing, or is not a list", name)
	}
	if !ok || !w.spend(len(*list)) {
		return nil
	}
	return *list
}

// frame is one call of a stack.
type frame struct {
	label string
	rank  int // the innermost frame of the highest rank labels a block; rank 0 labels none
}

var (
	pythonFile  = regexp.MustCompile(`\.py$|^<[^>]*>$|^<ipython`)
	torchFile   = regexp.MustCompile(`(^|/)torch/`)
	libraryFile = regexp.MustCompile(`/(site|dist)-packages/|/lib/python\d|^<frozen `)
)

// label names the innermost frame of the user's own code, or failing that, of a library's.
func (w *walker) label(object any) string {
	stack, ok := w.field(object, "frames").(*types.List)
	if !ok {
		return ""
	}
	if _, known := w.stacks[stack]; !known {
		var best frame
		for _, item := range w.items(stack, "frames") {
			if f := w.frame(item); f.rank > best.rank {
				best = f
			}
		}
		w.stacks[stack] = best.label
	}
	return w.stacks[stack]
}

func (w *walker) frame(object any) frame {
	dict, _ := object.(*types.Dict)
	f, known := w.frames[dict]
	if known {
		return f
	}
	const longestPath = 400
	file := w.text(object, "filename")
	file = strings.ReplaceAll(file[max(len(file)-longestPath, 0):], `\`, "/")
	switch {
	case !pythonFile.MatchString(file):
	case torchFile.MatchString(file):
		f.rank = 1
	case libraryFile.MatchString(file):
		f.rank = 2
	default:
		f.rank = 3
	}
	if f.rank > 0 {
		line, _ := w.field(object, "line").(int) // -1 or None where Python does not know it
		f.label = fmt.Sprintf("%s:%d %.100s", path.Base(file), line, w.text(object, "name"))
	}
	w.frames[dict] = f
	return f
}
