package model_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/gen/model"
)

func TestNames(t *testing.T) {
	for name, want := range map[model.Name]string{
		"AllocRaw":   "alloc_raw ALLOC_RAW AllocRaw allocRaw",
		"bufferID":   "buffer_id BUFFER_ID BufferId bufferId",
		"LoadPTXNow": "load_ptx_now LOAD_PTX_NOW LoadPtxNow loadPtxNow",
		"IDs":        "ids IDS Ids ids",
		"X":          "x X X x",
	} {
		assert.Equal(t, want, strings.Join([]string{name.Snake(), name.Upper(), name.Pascal(), name.Camel()}, " "))
	}
}

func TestLowering(t *testing.T) {
	api, err := model.Load("../testdata/fixture")
	require.NoError(t, err)
	call := func(name model.Name) *model.Func {
		calls := api.Calls()
		return calls[slices.IndexFunc(calls, func(f *model.Func) bool { return f.Name == name })]
	}

	for name, want := range map[model.Name]string{
		"Open":        "gpupool_open: const char *name, const gpupool_counter_options *options, gpupool_counter *out",
		"Info":        "gpupool_counter_get_info: gpupool_counter counter, gpupool_counter_info *out_info",
		"Shift":       "gpupool_counter_shift: gpupool_counter counter, const void *data, size_t data_len, void *shifted, size_t shifted_len",
		"Run":         "gpupool_counter_run: gpupool_counter counter, gpupool_host_func fn, void *fn_data, gpupool_destroy fn_destroy",
		"Nanoseconds": "gpupool_counter_nanoseconds: gpupool_counter counter, int64_t timeout_ns, int64_t *out",
	} {
		var params []string
		for _, p := range call(name).CParams {
			params = append(params, model.Declare(p.CType(), p.Name))
		}
		assert.Equal(t, want, call(name).C+": "+strings.Join(params, ", "))
	}

	counter := call("Close").Owner
	assert.Same(t, call("Close"), counter.Destructor)
	assert.Same(t, call("Open"), counter.Constructor)
	assert.True(t, call("Successor").Receiver.Consumed)
	assert.True(t, call("Stop").Owner.HoldsCallback)
	assert.False(t, call("Run").Retry)

	assert.Equal(t, []string{
		"Takes one step. See <gpupool_counter_apply_all> for several, and <gpupool_counter_total>",
		"for the outcome. After <gpupool_counter_close> it fails with <GPUPOOL_ERR_INVALID_HANDLE>.",
	}, call("Apply").Doc.Lines(90, func(ref *model.Ref) string { return "<" + ref.C + ">" }))
}

func TestWhatCannotBeExpressedIsAnErrorWithFileAndLine(t *testing.T) {
	cases := []struct{ declaration, message string }{
		{"func Map(m map[int]int) error { return nil }", "Map cannot take a map[int]int"},
		{"func List() ([]int, error) { return nil, nil }", "List cannot return a []int"},
		{"func Names(names []string) error { return nil }", "Names cannot take a []string"},
		{"func Many(n ...int) error { return nil }", "Many is generic or variadic"},
		{"func Any[T any](v T) error { return nil }", "Any is generic or variadic"},
		{"func Sure() int { return 0 }", "Sure must return an error last"},
		{"func Pair() (int, int, error) { return 0, 0, nil }", "a parameter, or one of several results, has no name"},
		{"func (t *Thing) Reset() error { return nil }", "Thing.Reset: only handles have methods"},
		{"func ThingSpin() error { return nil }", "the C name gpupool_thing_spin is already taken"},
		{"func (t Thing) Listen(on Again) error { return nil }", "Listen takes a repeating callback"},
		{"func Clash(data []byte, dataLen int) error { return nil }", "Clash would have two C parameters named data_len"},
		{"type Reader interface{}", "type Reader is not a handle"},
		{"type Nested struct{ Items []int }", "field Nested.Items cannot have type []int"},
		{"type Secret struct{ A, b int }", "C shares the memory of a Secret"},
		{"type Asks func() bool", "callback Asks cannot return a result"},
		{"var Global int", "Global is not a constant of an enum"},
		{"//gpupool:bloking", "unknown directive //gpupool:bloking"},
		{"func Wait() error { return nil }\n//gpupool:optional stream", ""},
		{"func Free() error { return nil }", "//gpupool:optional: Free has no parameter stream"},
	}
	source := `package core
type Handle uint64
type Code int32
type Thing Handle
type Again func()
func (t Thing) Spin() error { return nil }
`
	dir := t.TempDir()
	var want []string
	for _, c := range cases {
		if c.message != "" {
			want = append(want, fmt.Sprintf("%s/core.go:%d: %s", dir, strings.Count(source, "\n")+1, c.message))
		}
		source += c.declaration + "\n"
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module core\ngo 1.26\n"), 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "core.go"), []byte(source), 0o644))

	_, err := model.Load(dir)
	for _, message := range want {
		assert.ErrorContains(t, err, message)
	}
}
