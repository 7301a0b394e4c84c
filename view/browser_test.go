package view_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/trace"
	"github.com/gpupool/gpupool/view"
)

// browser is headless Chromium with one tab.
type browser struct {
	testing.TB
	ctx context.Context
}

func newBrowser(t testing.TB) browser {
	t.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv("GPUPOOL_CHROMIUM"), "chromium"))
	if err != nil {
		t.Skipf("the page is tested in Chromium; install it or set GPUPOOL_CHROMIUM: %v", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(path), chromedp.DisableGPU, chromedp.WindowSize(1280, 1100), chromedp.StartTimeout(time.Minute),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // as root it does not start otherwise
	)...)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

// savePage returns the address of the page of a file's first trace.
func savePage(t testing.TB, title, file string) string {
	t.Helper()
	traces, err := trace.Read(strings.NewReader(file))
	require.NoError(t, err)
	layout, err := trace.Survey(traces[0], nil)
	require.NoError(t, err)
	var page bytes.Buffer
	require.NoError(t, view.Write(&page, title, traces[0], layout))
	path := filepath.Join(t.TempDir(), "page.html")
	require.NoError(t, os.WriteFile(path, page.Bytes(), 0o600))
	return "file://" + path
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.Helper()
	require.NoError(b, chromedp.Do(b.ctx, steps...))
}

// open returns once the page has been drawn.
func (b browser) open(url string) {
	b.Helper()
	b.do(chromedp.Navigate(url), chromedp.WaitReady("#legend li"))
}

func evaluate[T any](b browser, format string, args ...any) T {
	b.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[T](fmt.Sprintf(format, args...)))
	require.NoError(b, err)
	return value
}

func (b browser) texts(selector string) []string {
	b.Helper()
	return evaluate[[]string](b, `[...document.querySelectorAll(%q)].map(e => e.textContent)`, selector)
}

func (b browser) text(selector string) string {
	b.Helper()
	return strings.Join(b.texts(selector), "|")
}

// point is a place in a canvas's plot, given in fractions of the plot's sides.
func (b browser) point(id string, across, down float64) (x, y float64) {
	b.Helper()
	const axisWidth = 72
	box := evaluate[struct{ X, Y, Width, Height float64 }](b, `document.getElementById(%q).getBoundingClientRect().toJSON()`, id)
	return box.X + axisWidth + across*(box.Width-axisWidth), box.Y + down*box.Height
}

func (b browser) click(id string, across, down float64) {
	b.Helper()
	b.do(chromedp.MouseClickXY(b.point(id, across, down)))
}

// hover returns the tooltip's lines.
func (b browser) hover(id string, across, down float64) []string {
	b.Helper()
	x, y := b.point(id, across, down)
	b.do(chromedp.MouseEvent(chromedp.MouseMoved, x, y))
	return b.texts("#tip div")
}

func (b browser) press(buttonID string) {
	b.Helper()
	b.do(chromedp.Click("#" + buttonID))
}
