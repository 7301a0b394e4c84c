package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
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
	bytes, err := humanize.ParseBytes(string(text))
	// humanize drops commas, and would read 1,5GiB as 15 GiB.
	if err != nil || strings.Contains(string(text), ",") || bytes == 0 || bytes > math.MaxInt {
		return fmt.Errorf("%q is not a size above 0 and below 8EiB, such as 8GiB, 1.5GB or 1048576", text)
	}
	*s = size(bytes)
	return nil
}
