package core

import (
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/gpupool/gpupool/core/internal/ranges"
)

// ParseSize reads a number of bytes, such as "4096", "1.5 GB" or "8GiB".
func ParseSize(text string) (int, error) {
	bytes, err := humanize.ParseBytes(strings.TrimSpace(text))
	// The library drops commas, and would read a decimal one as ten times too much.
	// It also reads a share, such as 0.9, as zero, which as a limit is none.
	if err != nil || bytes > ranges.MaxSize || strings.Contains(text, ",") || bytes == 0 && strings.ContainsAny(text, "123456789") {
		return 0, fail(ErrInvalidArgument, "%q is not a size up to %s: write it as 4096, 1.5GB or 8GiB", text, sized(ranges.MaxSize))
	}
	return int(bytes), nil
}

// sizeFromEnvironment returns zero if the variable is not set.
func sizeFromEnvironment(name string) (int, error) {
	text := os.Getenv(name)
	if text == "" {
		return 0, nil
	}
	bytes, err := ParseSize(text)
	if err != nil {
		return 0, fail(ErrInvalidArgument, "%s: %v", name, err)
	}
	return bytes, nil
}

func sized[N int | uint64](bytes N) string { return humanize.IBytes(uint64(bytes)) }
