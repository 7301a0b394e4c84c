package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/gen/model"
)

func TestCheck(t *testing.T) {
	calls := []*model.Func{{Decl: model.Decl{C: "open"}}, {Decl: model.Decl{C: "trim"}}}
	for exemptions, want := range map[string][]string{
		"":                                 {"no test reaches trim"},
		"c trim":                           {"no test reaches trim"},
		"rust trim has a reason":           {"no test reaches trim"},
		"c trim has a reason":              nil,
		"c trim reason\nc open reason":     {"open is reached, so it needs no exemption"},
		"c trim reason\nc vanished reason": {"vanished is exempt, but there is no such call"},
	} {
		require.Equal(t, want, check(calls, "c", []string{"open"}, exemptions), exemptions)
	}
}
