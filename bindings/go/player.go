package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/gpupool/gpupool/core"
)

const patience = 10 * time.Second

var codes = map[string]core.Code{
	"invalid_argument": core.ErrInvalidArgument,
	"invalid_handle":   core.ErrInvalidHandle,
	"out_of_memory":    core.ErrOutOfMemory,
	"conflict":         core.ErrConflict,
	"unsupported":      core.ErrUnsupported,
	"capture":          core.ErrCapture,
	"timeout":          core.ErrTimeout,
	"device":           core.ErrDevice,
}

// A player is the state of one scenario. Its values are handles and ints.
type player struct {
	directory, device string

	values    map[string]any
	handles   []any
	recording string
	stall     chan struct{}
	gaveUp    atomic.Bool
	callbacks atomic.Int64
}

func play(s scenario, directory, device string) (err error) {
	p := &player{directory: directory, device: device, values: map[string]any{}}
	defer func() { err = errors.Join(err, p.finish()) }()
	var steps []line
	for _, text := range []string{"open - 0 0 0 -> p", "stream p -> a", "stream p -> b"} {
		steps = append(steps, line{"at the start", strings.Fields(text)})
	}
	for _, step := range append(steps, s.steps...) {
		if err := p.step(step.words); err != nil {
			return fmt.Errorf("%s: %s: %w", step.place, strings.Join(step.words, " "), err)
		}
	}
	return nil
}

func (p *player) finish() (err error) {
	p.resume()
	for _, handle := range slices.Backward(p.handles) {
		err = errors.Join(err, end(handle))
	}
	if p.gaveUp.Load() {
		err = errors.Join(err, errors.New("something waited for the stalled stream"))
	}
	return err
}

func (p *player) resume() {
	if p.stall != nil {
		close(p.stall)
		p.stall = nil
	}
}

func (p *player) step(words []string) error {
	words, failure := cut(words, "!")
	words, wanted := cut(words, "->")
	results, err := p.perform(words[0], words[1:])
	switch {
	case failure != nil:
		if err == nil || !errors.Is(err, codes[failure[0]]) || !strings.Contains(err.Error(), strings.Join(failure[1:], " ")) {
			return errors.Join(errors.New("it did not fail like that"), err)
		}
		return nil
	case err != nil:
		return err
	case len(wanted) > len(results):
		return fmt.Errorf("it has only %d results", len(results))
	}
	for i, word := range wanted {
		if number, err := strconv.Atoi(word); err != nil {
			p.bind(word, results[i])
		} else if results[i] != number {
			return fmt.Errorf("the results are %v", results)
		}
	}
	return nil
}

func (p *player) bind(name string, value any) {
	p.values[name] = value
	if _, isNumber := value.(int); !isNumber {
		p.handles = append(p.handles, value)
	}
}

func cut(words []string, mark string) (before, after []string) {
	if i := slices.Index(words, mark); i >= 0 {
		return words[:i], words[i+1:]
	}
	return words, nil
}

// perform turns a panic into an error, so that verbs need not check each call and argument.
func (p *player) perform(verb string, words []string) (results []any, err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case error:
			err = cause
		default:
			err = fmt.Errorf("%v", cause)
		}
	}()
	if verbs[verb] == nil {
		return nil, errors.New("there is no such verb")
	}
	return verbs[verb](&call{p, words}), nil
}

// A call is the arguments of one step.
type call struct {
	*player
	words []string
}

func (c *call) value(i int) any {
	if number, err := strconv.Atoi(c.words[i]); err == nil {
		return number
	}
	return c.values[c.words[i]]
}

// arg is argument i, or the zero value for none.
func arg[T any](c *call, i int) (value T) {
	if c.words[i] == "-" {
		return value
	}
	return c.value(i).(T)
}

func (c *call) int(i int) int            { return arg[int](c, i) }
func (c *call) ptr(i int) core.Ptr       { return core.Ptr(c.int(i)) }
func (c *call) pool() core.Pool          { return arg[core.Pool](c, 0) }
func (c *call) stream(i int) core.Stream { return arg[core.Stream](c, i) }

func (c *call) framework(i int) core.Framework { return arg[core.Framework](c, i) }

func (c *call) array(i int) core.Array[uint32] {
	return core.Array[uint32]{Buffer: arg[core.Buffer](c, i)}
}

func (c *call) memory(i int) core.Memory {
	return map[string]core.Memory{"device": core.MemoryDevice, "pinned": core.MemoryPinned}[c.words[i]]
}

func (c *call) ranges(from int) (ranges []core.Range) {
	for i := from; i < len(c.words); i += 2 {
		ranges = append(ranges, core.Range{Offset: c.int(i), Count: c.int(i + 1)})
	}
	return ranges
}

type number interface{ ~int | ~uint32 | ~uint64 }

// rest is the arguments from one on.
func rest[N number](c *call, from int) (numbers []N) {
	for i := from; i < len(c.words); i++ {
		numbers = append(numbers, N(c.int(i)))
	}
	return numbers
}

func must[T any](value T, err error) T {
	none(err)
	return value
}

// none, one and many make the results of a verb.
func none(err error) []any {
	if err != nil {
		panic(err)
	}
	return nil
}

func one[T any](value T, err error) []any { return []any{must(value, err)} }

func many[N number](numbers ...N) (results []any) {
	for _, n := range numbers {
		results = append(results, int(n))
	}
	return results
}

func bit(set bool) int {
	if set {
		return 1
	}
	return 0
}
