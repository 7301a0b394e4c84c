package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/term"
)

const (
	progressInterval = 250 * time.Millisecond
	eraseLine        = "\r\x1b[K"
)

// progress keeps one line of a terminal up to date. A short run shows nothing.
type progress struct {
	terminal io.Writer
	name     string
	total    int
	due      time.Time
}

func newProgress(w io.Writer, name string, total int) *progress {
	if file, ok := w.(*os.File); !ok || !term.IsTerminal(int(file.Fd())) {
		w = io.Discard
	}
	return &progress{terminal: w, name: name, total: total, due: time.Now().Add(progressInterval)}
}

func (p *progress) show(done int) {
	if now := time.Now(); now.After(p.due) {
		p.due = now.Add(progressInterval)
		fmt.Fprintf(p.terminal, "%s%s: %d%% of %d events", eraseLine, p.name, 100*done/p.total, p.total)
	}
}

func (p *progress) erase() {
	fmt.Fprint(p.terminal, eraseLine)
}
