package main

import (
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/gpupool/gpupool/core"
)

// size is a number of bytes that people read and write with a unit.
type size int

func (s size) String() string {
	if s < humanize.KiByte {
		return humanize.IBytes(uint64(s))
	}
	return humanize.IBytesN(uint64(s), 4)
}

func (s *size) UnmarshalText(text []byte) error {
	bytes, err := core.ParseSize(string(text))
	if err == nil && bytes == 0 {
		return fmt.Errorf("%q is not a size above 0", text)
	}
	*s = size(bytes)
	return err
}
