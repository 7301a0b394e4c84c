// Command abi fails if a header breaks programs that were built against the baseline.
//
// It asks the C compiler, not the generator, what the header means. With -update it records
// additions, and, once the ABI's version has changed, anything.
package main

import (
	"flag"
	"log"
	"os"
	"strings"
)

func main() {
	log.SetFlags(0)
	update := flag.Bool("update", false, "rewrite the baseline")
	flag.Parse()
	if flag.NArg() != 2 {
		log.Fatal("usage: abi [-update] HEADER BASELINE")
	}
	header, baseline := flag.Arg(0), flag.Arg(1)

	now, err := describe(header)
	if err != nil {
		log.Fatal(err)
	}
	text, err := os.ReadFile(baseline)
	if err != nil {
		log.Fatal(err)
	}
	before := parseFacts(string(text))
	if broken := breaks(before, now); len(broken) > 0 && (!*update || before[version] == now[version]) {
		log.Fatalf("%s breaks the ABI:\n  %s\nUndo that, or raise ABIVersion in gen/model and run `make generate abi-baseline`.",
			header, strings.Join(broken, "\n  "))
	}
	if *update {
		if err := os.WriteFile(baseline, []byte(now.String()), 0o644); err != nil {
			log.Fatal(err)
		}
	} else if added := len(now) - len(before); added > 0 {
		log.Printf("The ABI has %d additions. Run `make abi-baseline` to protect them too.", added)
	}
}
