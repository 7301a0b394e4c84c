// Package cgen has what the checks need to write C for every call of the API.
package cgen

import (
	"strings"

	"github.com/gpupool/gpupool/gen/model"
)

// Calls loads the API. The working directory must be the root of the checkout.
func Calls() ([]*model.Func, error) {
	api, err := model.Load("core")
	if err != nil {
		return nil, err
	}
	return api.Calls(), nil
}

// List spells each of a call's C parameters, with commas between them.
func List(call *model.Func, spell func(model.CParam) string) string {
	var spelled []string
	for _, p := range call.CParams {
		spelled = append(spelled, spell(p))
	}
	return strings.Join(spelled, ", ")
}
