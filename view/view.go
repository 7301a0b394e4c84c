// Package view draws a trace as one HTML page that needs no other file and no network.
package view

import (
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"fmt"
	"html/template"
	"io"

	"github.com/gpupool/gpupool/trace"
)

var (
	//go:embed page/page.html
	markup string
	//go:embed page/page.css
	style string
	//go:embed page/page.js
	script string
)

var page = template.Must(template.New("page").Parse(markup))

// Write writes the page of a trace and its layout.
func Write(w io.Writer, title string, t *trace.Trace, layout *trace.Layout) error {
	d, err := newData(t, layout)
	if err != nil {
		return err
	}
	return page.Execute(w, map[string]any{
		"Title": title, "Data": d, "Style": template.CSS(style), "Script": template.JS(script),
		// Labels are only ever set as text. Should one slip through, the browser still runs nothing else.
		"Policy": fmt.Sprintf("default-src 'none'; script-src '%s'; style-src '%s'", digest(script), digest(style)),
	})
}

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return "sha256-" + base64.StdEncoding.EncodeToString(sum[:])
}
