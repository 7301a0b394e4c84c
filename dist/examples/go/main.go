// Command go uploads on one stream and copies on another, with no wait between them.
package main

import (
	"fmt"
	"log"

	"github.com/gpupool/gpupool/core"
)

func main() {
	pool := must(core.Open("auto", core.PoolOptions{}))
	first, second := must(pool.NewStream()), must(pool.NewStream())
	x, y := must(core.Alloc[int32](pool, 4, first)), must(core.Alloc[int32](pool, 4, second))
	check(x.Upload([]int32{1, 2, 3, 4}, first))
	check(y.CopyFrom(x.Buffer, second))
	out := must(y.Download())
	fmt.Println(out[0], out[1], out[2], out[3], "on", must(pool.Info()).Device)
	check(pool.Close())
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
