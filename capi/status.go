package main

// #include "process.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"

	"github.com/gpupool/gpupool/core"
)

func statusOf(err error) int32 {
	if err == nil {
		return 0
	}
	return fail(err)
}

// fail makes err the thread's last error. An export runs on its caller's thread throughout.
func fail(err error) int32 {
	code, hopeless := core.ErrInternal, false
	if known, ok := errors.AsType[*core.Error](err); ok {
		code, hopeless = known.Code, known.Hopeless
	}
	C.gp_set_error(C.CString(err.Error()), C.bool(hopeless))
	return int32(code)
}

// catch, deferred, keeps a panic from crossing into C. A call without a status passes nil.
func catch(status *int32) {
	if cause := recover(); cause != nil {
		code := fail(fmt.Errorf("a bug in gpupool: %v\n%s", cause, debug.Stack()))
		if status != nil {
			*status = code
		}
	}
}

func invalid(format string, args ...any) error {
	return &core.Error{Code: core.ErrInvalidArgument, Message: fmt.Sprintf(format, args...)}
}

func isNull(name string) error { return invalid("%s is NULL", name) }
