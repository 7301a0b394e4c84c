package rust

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/gen/model"
)

// TestFixture builds the crate's hand-written base around the fixture, with one method added in Go.
func TestFixture(t *testing.T) {
	if _, err := exec.LookPath("cargo"); err != nil {
		t.Skip("it needs cargo")
	}
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), "sh", "-eu", "gen/rust/testdata/fixture.sh", t.TempDir())
	cmd.Dir = checkout
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}

// A call that is renamed must not lose its `unsafe` in silence.
func TestPolicyNamesWhatCoreHas(t *testing.T) {
	api, err := model.Load("../../core")
	require.NoError(t, err)
	var known []string
	for _, f := range api.Calls() {
		known = append(known, f.C)
	}
	for _, s := range api.Structs {
		for _, f := range s.Fields {
			known = append(known, s.C+"."+f.C)
		}
	}
	var handles []model.Name
	for _, h := range api.Handles {
		handles = append(handles, h.Name)
	}

	require.Subset(t, handles, borrowers)
	require.Subset(t, known, respelled)
	require.Subset(t, known, exclusive)
	for name := range promises {
		require.Contains(t, known, name)
	}
}

func TestUncheckedOutputIsRefused(t *testing.T) {
	kinds := &model.Value{Out: true, Type: model.Type{Kind: model.Slice, Elem: &model.Type{Kind: model.EnumKind}}}
	list := &model.Func{Decl: model.Decl{C: "gpupool_list"}, Params: []*model.Value{kinds}}
	_, err := Emit(&model.API{Functions: []*model.Func{list}})
	require.ErrorContains(t, err, "gpupool_list: Rust cannot receive an enum")
}
