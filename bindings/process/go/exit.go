// Command go returns from main with live buffers, guards and queued work, for ../exit.sh.
package main

import (
	"cmp"
	"log"
	"os"
	"time"

	"github.com/gpupool/gpupool/core"
)

var device = cmp.Or(os.Getenv("GPUPOOL_TEST_DEVICE"), "host")

func main() {
	pool := must(core.Open(device, core.PoolOptions{}))
	stream := must(pool.NewStream())
	must(must(pool.Stage(stream, core.StageOptions{})).Alloc(64, 0))
	for range 20 {
		array := must(core.Alloc[byte](pool, 1<<16, stream))
		check(array.Fill(1, stream))
		check(stream.Enqueue(func() { time.Sleep(time.Millisecond) }))
		check(must(stream.Fence()).Notify(func(error) {}))
		must(array.Write(stream))
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
