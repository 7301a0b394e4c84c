// Command reach finds the calls of the API that a language's tests never make. check.sh drives it.
//
//	reach recorder            prints the C of a library that logs each call and passes it on
//	reach from-profile FILE   prints the calls that a Go coverage profile of core has entered
//	reach check LANGUAGE LOG  fails if a call is neither in the log nor in exempt.txt
package main

import (
	"fmt"
	"log"
	"os"
	"slices"
	"strings"

	"github.com/gpupool/gpupool/bindings/internal/cgen"
	"github.com/gpupool/gpupool/gen/model"
)

const exemptions = "bindings/reach/exempt.txt"

func main() {
	log.SetFlags(0)
	calls, err := cgen.Calls()
	if err != nil {
		log.Fatal(err)
	}
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "recorder":
		printRecorder(calls)
	case len(args) == 2 && args[0] == "from-profile":
		printCovered(calls, read(args[1]))
	case len(args) == 3 && args[0] == "check":
		reached := strings.Fields(read(args[2]))
		if problems := check(calls, args[1], reached, read(exemptions)); len(problems) > 0 {
			log.Fatalf("In %s:\n  %s\nTest each call, or give a reason in %s.", args[1], strings.Join(problems, "\n  "), exemptions)
		}
		slices.Sort(reached)
		fmt.Printf("The %s tests reach %d of %d calls.\n", args[1], len(slices.Compact(reached)), len(calls))
	default:
		log.Fatal("usage: reach recorder | from-profile FILE | check LANGUAGE LOG")
	}
}

func read(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	return string(text)
}

func check(calls []*model.Func, language string, reached []string, exemptions string) (problems []string) {
	exempt := map[string]bool{}
	for line := range strings.Lines(exemptions) {
		if words := strings.Fields(line); len(words) > 2 && words[0] == language {
			exempt[words[1]] = true
		}
	}
	for _, call := range calls {
		switch isReached := slices.Contains(reached, call.C); {
		case !isReached && !exempt[call.C]:
			problems = append(problems, "no test reaches "+call.C)
		case isReached && exempt[call.C]:
			problems = append(problems, call.C+" is reached, so it needs no exemption")
		}
		delete(exempt, call.C)
	}
	for name := range exempt {
		problems = append(problems, name+" is exempt, but there is no such call")
	}
	return problems
}
