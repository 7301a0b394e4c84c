package view_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	head     = "op,id,bytes,stream,label\n"
	firstRow = 0.02 // of the map's height

	story = head +
		"alloc,1,100663296,0,weights\n" +
		"alloc,2,33554432,0,keys\n" +
		"alloc,3,33554432,0,keys\n" +
		"alloc,4,1024,1,\n" +
		"free,1,100663296,0,\n"
)

func TestPageOpensAtThePeak(t *testing.T) {
	b := newBrowser(t)
	b.open(savePage(t, "story", story))
	assert.Equal(t, "5 events · 2 streams · 0 page moves", b.text("#summary"))
	assert.Equal(t, "160 MiB", b.texts("dd")[0])
	assert.Equal(t, "Address space at event 4|Largest holders at the peak", b.text("#map-title, #holders-title"))
	assert.Equal(t, "weights|1|96 MiB|60.0%|keys|2|64 MiB|40.0%|unlabelled, 1 KiB each|1|1 KiB|0.0%", b.text("td"))
	assert.Equal(t, []string{"weights", "96 MiB (100,663,296 bytes) on stream 0", "Allocated at event 1, freed at 5"},
		b.hover("map", 0.5, firstRow))
	assert.Equal(t, []int{0x3d, 0x6d, 0xf2, 0xff}, evaluate[[]int](b,
		`[...document.getElementById("map").getContext("2d").getImageData(200, 5, 1, 1).data]`), "the largest holder's colour")
	assert.Zero(t, evaluate[int](b, `performance.getEntriesByType("resource").length`))
}

func TestClickingMovesThroughTime(t *testing.T) {
	b := newBrowser(t)
	b.open(savePage(t, "story", story))
	assert.Equal(t, []string{"Event 2", "live 128 MiB", "gpupool reserves 128 MiB"}, b.hover("timeline", 0.3, 0.5))

	b.click("timeline", 0.9, 0.5)
	assert.Equal(t, "Largest holders at event 5", b.text("#holders-title"))
	assert.Equal(t, "keys", b.texts("td")[0])
	assert.Contains(t, b.hover("map", 0.5, firstRow), "Idle")

	b.click("moment", 0.2, 0.5)
	assert.Equal(t, "live 128 MiB", b.texts("#legend li")[0])
	b.press("to-peak")
	assert.Equal(t, "Largest holders at the peak", b.text("#holders-title"))

	b.click("map", 0.5, firstRow)
	assert.Contains(t, b.text("#map-hint"), "8 MiB from offset 0 B")
	assert.Contains(t, b.hover("map", 0.5, 0.9), "weights")
}

func TestZoomNarrowsTheTimelineAroundTheMoment(t *testing.T) {
	b := newBrowser(t)
	b.open(savePage(t, "churn", churn(400, 20)))
	b.click("timeline", 0.501, 0.5)
	b.press("zoom-in")
	assert.Contains(t, b.hover("timeline", 0.005, 0.5), "Event 151")
	b.press("zoom-out")
	assert.Contains(t, b.hover("timeline", 0.999, 0.5), "Event 400")
}

func TestLabelsStayText(t *testing.T) {
	b := newBrowser(t)
	for _, label := range []string{
		`</script><script>document.title="run"</script>`,
		`<!--<script>`,
		`"><img src=x onerror="document.title='run'">`,
		"{{.Script}} ${1} \\ \u2028 &amp; ]]> 重み",
	} {
		b.open(savePage(t, label, head+`alloc,1,8388608,0,"`+strings.ReplaceAll(label, `"`, `""`)+"\"\n"))
		assert.Equal(t, label, b.text("h1"))
		assert.Equal(t, label+" · gpupool", b.text("title"))
		assert.Equal(t, label, b.texts("td")[0])
		assert.Contains(t, b.hover("map", 0.5, firstRow), label)
		assert.Len(t, b.texts("script, img"), 2)
	}
}

func TestPageShowsEachKindOfFile(t *testing.T) {
	contents := func(name string) string {
		file, err := os.ReadFile("../trace/testdata/" + name)
		require.NoError(t, err)
		return string(file)
	}
	b := newBrowser(t)
	for want, file := range map[string]string{
		"PyTorch reserved84 MiB": contents("two_gpus.pickle"),
		"Peak live430.2 MiB":     contents("rmm.csv"),
		"Peak live0 B":           head + "alloc,1,0,0,\n",
		"the file is cut short":  "# gpupool trace 1\n" + story + "free,2,335",
	} {
		b.open(savePage(t, "file", file))
		assert.Contains(t, b.text("header"), want)
		assert.Contains(t, b.hover("timeline", 0, 0.5), "Event 1")
	}
}

// churn is a trace that keeps about so many blocks live, with a thousand labels.
func churn(events, blocks int) string {
	random := rand.New(rand.NewPCG(1, 1))
	live := make([]bool, 2*blocks)
	text := []byte(head)
	for range events {
		id := random.IntN(len(live))
		if live[id] = !live[id]; live[id] {
			text = fmt.Appendf(text, "alloc,%d,%d,0,layer %d\n", id, 1+random.IntN(256<<random.IntN(15)), random.IntN(1000))
		} else {
			text = fmt.Appendf(text, "free,%d,,0,\n", id)
		}
	}
	return string(text)
}

func BenchmarkMillionEvents(b *testing.B) {
	for _, blocks := range []int{5_000, 200_000} {
		file, chromium := churn(1_000_000, blocks), newBrowser(b)
		url := savePage(b, "churn", file)
		chromium.open(url)
		measure := func(name string, step func()) {
			b.Run(fmt.Sprintf("%d live/%s", blocks, name), func(b *testing.B) {
				for b.Loop() {
					step()
				}
			})
		}
		measure("write", func() { savePage(b, "churn", file) })
		measure("open", func() { chromium.open(url) })
		measure("scrub", func() {
			evaluate[bool](chromium, `moment.value = %d; moment.dispatchEvent(new Event("input"))`, 500_000+rand.IntN(500_000))
		})
	}
}
