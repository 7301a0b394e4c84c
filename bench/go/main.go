// Command go times gpupool from Go, and prints a line of JSON for each figure.
package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/gpupool/gpupool/core"
)

const (
	kib, mib = 1 << 10, 1 << 20
	repeats  = 9
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

type bench struct {
	pool    core.Pool
	streams [2]core.Stream
	subject string
}

func main() {
	b := bench{pool: must(core.Open(os.Getenv("GPUPOOL_TEST_DEVICE"), core.PoolOptions{})), subject: "gpupool"}
	b.streams = [...]core.Stream{must(b.pool.NewStream()), must(b.pool.NewStream())}
	b.blocks()
	b.buffers()
	b.many(10)
	b.many(1000)
	b.transfers()

	must(b.streams[0].Handle())
	b.subject += ", handle taken"
	b.blocks()
	check(b.pool.Close())
}

func (b bench) report(row, unit string, values ...float64) {
	slices.Sort(values)
	check(json.NewEncoder(os.Stdout).Encode(map[string]any{
		"row": row, "interface": "Go", "subject": b.subject, "unit": unit,
		"median": values[len(values)/2], "min": values[0], "max": values[len(values)-1],
	}))
}

// measure returns the nanoseconds per step of each repeat, after one to warm up.
func (b bench) measure(steps int, step func()) []float64 {
	times := make([]float64, repeats+1)
	for repeat := range times {
		start := time.Now()
		for range steps {
			step()
		}
		times[repeat] = float64(time.Since(start)) / float64(steps)
		check(cmp.Or(b.streams[0].Synchronize(), b.streams[1].Synchronize()))
	}
	return times[1:]
}

func (b bench) time(row string, steps int, step func()) {
	b.report(row, "ns", b.measure(steps, step)...)
}

func (b bench) blocks() {
	stream, random := b.streams[0], rand.New(rand.NewPCG(1, 1)) //nolint:gosec // a repeatable workload
	size := func() int { return int(256 * math.Pow(4*mib/256, random.Float64())) }
	var (
		live  [1000]core.Ptr
		steps [1 << 17]struct{ victim, bytes int32 }
		next  int
	)
	for i := range live {
		live[i] = must(b.pool.AllocRaw(size(), stream))
	}
	for i := range steps {
		steps[i].victim, steps[i].bytes = random.Int32N(int32(len(live))), int32(size())
	}
	churn := func() {
		step := steps[next%len(steps)]
		next++
		check(b.pool.FreeRaw(live[step.victim], stream))
		live[step.victim] = must(b.pool.AllocRaw(int(step.bytes), stream))
	}
	b.time("A1 churn", 50_000, churn)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range 100_000 {
		churn()
	}
	runtime.ReadMemStats(&after)
	b.report("Go heap allocations in 100,000 steps of churn", "count", float64(after.Mallocs-before.Mallocs))
	check(b.pool.FreeRawBatch(live[:], stream))

	b.time("A3 one block", 50_000, func() { check(b.pool.FreeRaw(must(b.pool.AllocRaw(4*kib, stream)), stream)) })
}

func (b bench) alloc(bytes int, memory core.Memory) core.Buffer {
	return must(b.pool.Alloc(bytes, 1, b.streams[0], core.BufferOptions{Memory: memory}))
}

func (b bench) buffers() {
	stream := b.streams[0]
	for name, bytes := range map[string]int{"4 KiB": 4 * kib, "64 MiB": 64 * mib} {
		b.time("buffer's life, "+name, 500, func() {
			buffer := b.alloc(bytes, core.MemoryDevice)
			check(must(buffer.Write(stream)).Release())
			check(buffer.Close())
		})
		b.time("pinned buffer, "+name, 500, func() { check(b.alloc(bytes, core.MemoryPinned).Close()) })
	}
	small, turn, data := b.alloc(256, core.MemoryDevice), 0, make([]byte, 256)
	b.time("G2 hand a buffer over", 500, func() {
		turn++
		check(must(small.Write(b.streams[turn%2])).Release())
	})
	b.time("blocking guard", 2000, func() { check(must(small.ReadBlocking()).Release()) })
	b.time("fence", 500, func() { check(must(stream.Fence()).Close()) })
	b.time("fill 256 B", 200, func() { check(small.Fill(data[:1], stream)) })
	b.time("T4 upload 256 B", 200, func() { check(small.Upload(data, stream, 0)) })
	b.time("download 256 B", 200, func() { check(small.Download(data, 0)) })
	b.time("T1 stage 16 arrays", 25, func() {
		transaction := must(b.pool.Stage(stream, core.StageOptions{}))
		for range 16 {
			must(transaction.Put(data, 0))
		}
		check(cmp.Or(transaction.Flush(), transaction.End()))
	})

	var (
		uses  [8]core.Use
		views [8]core.View
	)
	for i := range uses {
		uses[i] = core.Use{Buffer: b.alloc(4*kib, core.MemoryDevice), Write: true}
	}
	b.time("G1 guard 8 buffers, last written here", 400, func() { check(must(stream.Guard(uses[:], views[:])).Release()) })
}

// many times the features that handle count things at once.
func (b bench) many(count int) {
	stream, of := b.streams[0], fmt.Sprint(" of ", count)
	sizes, ptrs := slices.Repeat([]int{4 * kib}, count), make([]core.Ptr, count)
	b.time("batch"+of, 10_000/count, func() {
		check(cmp.Or(b.pool.AllocRawBatch(sizes, stream, ptrs), b.pool.FreeRawBatch(ptrs, stream)))
	})
	b.time("scope"+of, 5000/count, func() {
		scope := must(b.pool.Scope(stream))
		for range count {
			must(scope.Alloc(4*kib, 1, core.BufferOptions{}))
		}
		check(scope.End())
	})
	ranges := make([]core.Range, count)
	for i := range ranges {
		ranges[i] = core.Range{Offset: 64 * i, Count: 64}
	}
	b.time("partitioned buffer"+of, 5000/count, func() {
		parts := must(b.pool.AllocPartitioned(64*count, 4, ranges, stream, core.BufferOptions{}))
		check(cmp.Or(must(parts.Write(stream)).Release(), parts.Close()))
	})
	arena, members := must(b.pool.Arena(count*4*kib, core.ArenaOptions{})), make([]core.Buffer, count)
	b.time("arena"+of, 5000/count, func() {
		for i := range members {
			members[i] = must(arena.Alloc(4*kib, 1, core.AccessReadWrite))
		}
		for _, member := range members {
			check(member.Close())
		}
	})
	check(arena.Close())
}

func (b bench) transfers() {
	data := slices.Repeat([]byte{1}, 512*mib)
	buffer := b.alloc(len(data), core.MemoryDevice)
	for row, step := range map[string]func(){
		"T3 upload 512 MiB":   func() { check(cmp.Or(buffer.Upload(data, b.streams[0], 0), buffer.Synchronize())) },
		"T3 download 512 MiB": func() { check(buffer.Download(data, 0)) },
	} {
		values := b.measure(1, step)
		for i, ns := range values {
			values[i] = float64(len(data)) / ns
		}
		b.report(row, "GB/s", values...)
	}
	check(buffer.Close())
}
