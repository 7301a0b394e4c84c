// Command go plays the shared scenarios through package core. See ../README.md.
package main

import (
	"cmp"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/core"
)

// A line is the words of one line of a scenario file.
type line struct {
	place string
	words []string
}

type scenario struct {
	name  string
	tags  []string
	steps []line
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatalf("usage: %s SCENARIO_DIRECTORY", os.Args[0])
	}
	directory, device := os.Args[1], cmp.Or(os.Getenv("GPUPOOL_TEST_DEVICE"), "host")
	scenarios, err := load(directory)
	if err != nil {
		log.Fatal(err)
	}
	// It keeps the CUDA context, which each scenario's pool would otherwise make anew.
	if _, err := core.DefaultPool(device); err != nil {
		log.Fatal(err)
	}
	foreign := "cuda"
	if strings.HasPrefix(device, "cuda") {
		foreign = "host"
	}

	var passed, failed, skipped int
	for _, s := range scenarios {
		if slices.Contains(s.tags, foreign) {
			fmt.Printf("skipped %s: it needs a %s device\n", s.name, foreign)
			skipped++
		} else if err := play(s, directory, device); err != nil {
			fmt.Printf("FAILED %s: %v\n", s.name, err)
			failed++
		} else {
			passed++
		}
	}
	core.Quiesce()
	fmt.Printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped)
	if failed > 0 || passed == 0 {
		os.Exit(1)
	}
}

func load(directory string) (scenarios []scenario, err error) {
	paths, err := filepath.Glob(filepath.Join(directory, "*.txt"))
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		for i, row := range strings.Split(string(text), "\n") {
			row, _, _ = strings.Cut(row, "#")
			switch words := strings.Fields(row); {
			case len(words) == 0:
			case words[0] == "scenario":
				scenarios = append(scenarios, scenario{name: words[1], tags: words[2:]})
			case len(scenarios) == 0:
				return nil, errors.New(path + " must begin with a scenario")
			default:
				last := &scenarios[len(scenarios)-1]
				last.steps = append(last.steps, line{fmt.Sprintf("%s:%d", path, i+1), words})
			}
		}
	}
	return scenarios, nil
}
