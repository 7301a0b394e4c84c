package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"time"
	"unsafe"

	"github.com/gpupool/gpupool/core"
)

const elementBytes = 4

var verbs = map[string]func(c *call) []any{
	"open": func(c *call) []any {
		device := c.words[0]
		if device == "-" {
			device = c.device
		}
		return one(core.Open(device, core.PoolOptions{Limit: c.int(1), StagingLimit: c.int(2), PinnedLimit: c.int(3)}))
	},
	"default": func(c *call) []any { return one(core.DefaultPool(c.device)) },
	"retire": func(c *call) []any {
		device := c.words[0]
		if device == "-" {
			device = must(must(core.DefaultPool(c.device)).Info()).Device
		}
		return none(core.CloseDefaultPool(device))
	},
	"close": func(c *call) []any { return none(end(c.value(0))) },
	"discard": func(c *call) []any {
		core.Discard(core.Handle(reflect.ValueOf(c.value(0)).Uint()))
		return nil
	},
	"info": info,
	"stats": func(c *call) []any {
		if stream, ok := c.value(0).(core.Stream); ok {
			s := must(stream.Stats())
			return many(s.LiveBytes, s.PeakLiveBytes)
		}
		s := must(c.pool().Stats())
		return many(s.LiveBytes, s.PeakLiveBytes, s.ReservedBytes, s.PinnedLiveBytes)
	},
	"limit": func(c *call) []any { return none(c.pool().SetLimit(c.int(1))) },
	"trim":  func(c *call) []any { return none(c.pool().Trim()) },
	"reset": func(c *call) []any { return none(c.pool().ResetPeaks()) },
	"pressure": func(c *call) []any {
		victim := c.array(1)
		return one(c.pool().OnPressure(func(int) { c.count(victim.Close()) }))
	},

	"stream": func(c *call) []any {
		if len(c.words) == 1 {
			return one(c.pool().NewStream())
		}
		return one(c.pool().WrapStream(uintptr(c.int(1)), c.int(2) != 0))
	},
	"sync":  func(c *call) []any { return none(arg[interface{ Synchronize() error }](c, 0).Synchronize()) },
	"fence": func(c *call) []any { return one(c.stream(0).Fence()) },
	"wait": func(c *call) []any {
		if fence, ok := c.value(0).(core.Fence); ok {
			return none(fence.Wait(time.Duration(c.int(1)) * time.Millisecond))
		}
		return none(c.stream(0).Wait(arg[core.Fence](c, 1)))
	},
	"notify": func(c *call) []any { return none(arg[core.Fence](c, 0).Notify(c.count)) },
	"stall":  stall,
	"resume": func(c *call) []any {
		c.resume()
		return nil
	},
	"callbacks": callbacks,

	"raw":     raw,
	"aligned": func(c *call) []any { return many(must(c.pool().AllocRawAligned(c.int(2), c.int(3), c.stream(1)))) },
	"use": func(c *call) []any {
		if f, ok := c.value(0).(core.Framework); ok {
			return none(f.RecordUse(c.ptr(1), c.framework(2), uintptr(c.int(3)), c.int(4) != 0))
		}
		return none(c.pool().RecordUse(c.ptr(2), c.stream(1)))
	},
	"free": free,

	"framework": func(c *call) []any {
		if c.words[1] == "-" {
			return one(c.pool().NewFramework(""))
		}
		return one(c.pool().NewFramework(c.words[1]))
	},
	"pin":      func(c *call) []any { return many(must(c.framework(0).AllocPinned(c.int(1)))) },
	"unpin":    func(c *call) []any { return none(c.framework(0).TrimPinned()) },
	"later":    func(c *call) []any { return none(c.framework(0).FreeLater(c.ptr(1))) },
	"cap":      func(c *call) []any { return none(c.framework(0).SetLimit(c.int(1))) },
	"capture":  func(c *call) []any { return none(c.framework(0).BeginCapture()) },
	"captured": func(c *call) []any { return none(c.framework(0).EndCapture()) },

	"alloc": alloc,
	"wrap": func(c *call) []any {
		return one(c.pool().Wrap(c.ptr(1), c.int(2), elementBytes, c.stream(3), core.BufferOptions{}, c.count))
	},
	"upload": func(c *call) []any { return none(c.array(0).UploadAt(rest[uint32](c, 3), c.stream(1), c.int(2))) },
	"download": func(c *call) []any {
		values := make([]uint32, c.int(2))
		none(c.array(0).DownloadTo(values, c.int(1)))
		return many(values...)
	},
	"fill": func(c *call) []any {
		if len(c.words) == 3 {
			return none(c.array(0).Fill(uint32(c.int(2)), c.stream(1)))
		}
		return none(c.array(0).FillRange(bytesOf(uint32(c.int(2))), c.stream(1), c.int(3), c.int(4)))
	},
	"copy": func(c *call) []any {
		if len(c.words) == 3 {
			return none(c.array(0).CopyFrom(c.array(2).Buffer, c.stream(1)))
		}
		return none(c.array(0).CopyRange(c.array(2).Buffer, c.stream(1), c.int(3), c.int(4), c.int(5)))
	},

	"read":    func(c *call) []any { return guard(c, guardable.Read, guardable.ReadBlocking) },
	"write":   func(c *call) []any { return guard(c, guardable.Write, guardable.WriteBlocking) },
	"consume": func(c *call) []any { return guard(c, core.Buffer.IntoRead, core.Buffer.IntoReadBlocking) },
	"guard":   guardSeveral,
	"release": func(c *call) []any {
		if fence := arg[core.Fence](c, 1); fence != 0 {
			return none(arg[core.Guard](c, 0).ReleaseAt(fence))
		}
		return none(arg[core.Guard](c, 0).ReleaseSynchronized())
	},
	"peek": func(c *call) []any { return many(must(core.HostSlice[uint32](arg[core.Guard](c, 0)))[:c.int(1)]...) },
	"poke": func(c *call) []any {
		copy(must(core.HostSlice[uint32](arg[core.Guard](c, 0))), rest[uint32](c, 1))
		return nil
	},

	"split": split,
	"get": func(c *call) []any {
		if arena, ok := c.value(0).(core.Arena); ok {
			return one(arena.Get(c.int(1)))
		}
		return one(arg[core.Partitioned](c, 0).Part(c.int(1)))
	},
	"shares": func(c *call) []any { return many(bit(must(c.array(0).SharesAllocation(c.array(1).Buffer)))) },
	"scope": func(c *call) []any {
		if len(c.words) == 1 {
			return one(arg[core.Scope](c, 0).Scope())
		}
		return one(c.pool().Scope(c.stream(1)))
	},
	"arena":  func(c *call) []any { return one(c.pool().Arena(c.int(1), core.ArenaOptions{Memory: c.memory(2)})) },
	"defrag": func(c *call) []any { return none(arg[core.Arena](c, 0).Defrag(c.stream(1))) },
	"resize": func(c *call) []any { return none(arg[core.Arena](c, 0).Resize(c.int(2), c.stream(1))) },

	"stage": func(c *call) []any { return one(c.pool().Stage(c.stream(1), core.StageOptions{Mapped: c.int(2) != 0})) },
	"put": func(c *call) []any {
		return many(must(arg[core.Transaction](c, 0).Put(bytesOf(rest[uint32](c, 2)...), c.int(1))))
	},
	"claim": claim,
	"flush": func(c *call) []any { return none(arg[core.Transaction](c, 0).Flush()) },

	"module": func(c *call) []any {
		return one(c.pool().LoadModule(must(os.ReadFile(filepath.Join(c.directory, c.words[1])))))
	},
	"kernel": func(c *call) []any { return one(arg[core.Module](c, 0).Kernel(c.words[1])) },
	"launch": launch,
	"check":  check,

	"export": func(c *call) []any {
		if c.words[1] == "-" {
			return one(arg[core.Guard](c, 0).ExportToHost())
		}
		return one(arg[core.Guard](c, 0).Export(uintptr(c.int(1))))
	},
	"size":      func(c *call) []any { return one(core.ParseSize(c.words[0])) },
	"label":     func(c *call) []any { return none(arg[core.Scope](c, 0).SetLabel(c.words[1])) },
	"report":    func(c *call) []any { return many(bit(strings.Contains(must(c.pool().Report()), c.words[1]))) },
	"available": func(c *call) []any { return one(c.pool().Available()) },
	"record": func(c *call) []any {
		c.recording = must(os.MkdirTemp("", "recording"))
		return none(c.pool().StartRecording(filepath.Join(c.recording, "trace.csv")))
	},
	"recorded": func(c *call) []any {
		defer os.RemoveAll(c.recording)
		none(c.pool().StopRecording())
		return many(strings.Count(string(must(os.ReadFile(filepath.Join(c.recording, "trace.csv")))), "\n"))
	},
}

func end(handle any) error {
	switch h := handle.(type) {
	case core.Guard:
		return h.Release()
	case interface{ End() error }:
		return h.End()
	}
	return handle.(io.Closer).Close()
}

func info(c *call) []any {
	switch h := c.value(0).(type) {
	case core.Pool:
		i := must(h.Info())
		return many(i.Limit, i.PageBytes)
	case core.Buffer:
		i := must(h.Info())
		return many(i.Count, i.Offset, bit(i.Memory == core.MemoryPinned), i.ID)
	case core.Arena:
		i := must(h.Info())
		return many(i.CapacityBytes, i.UsedBytes, i.LargestFreeBytes, i.Buffers)
	case core.Guard:
		return many(int(must(h.Ptr())), must(h.Bytes()))
	case core.Partitioned:
		return many(must(h.Count()))
	case core.Fence:
		return many(bit(must(h.Done())))
	}
	return many(int(must(c.stream(0).Handle())))
}

// count counts a callback that has no error to tell of.
func (p *player) count(err error) {
	if err == nil {
		p.callbacks.Add(1)
	}
}

func stall(c *call) []any {
	resumed := make(chan struct{})
	c.stall = resumed
	return none(c.stream(0).Enqueue(func() {
		select {
		case <-resumed:
		case <-time.After(patience):
			c.gaveUp.Store(true)
		}
	}))
}

func callbacks(c *call) []any {
	wanted := int64(c.int(0))
	for start := time.Now(); c.callbacks.Load() < wanted && time.Since(start) < patience; {
		time.Sleep(time.Millisecond)
	}
	if got := c.callbacks.Load(); got != wanted {
		panic(fmt.Errorf("there were %d", got))
	}
	return nil
}

func raw(c *call) []any {
	if f, ok := c.value(0).(core.Framework); ok {
		if len(c.words) == 2 {
			return many(must(f.AllocStreamless(c.int(1))))
		}
		return many(must(f.Alloc(c.int(1), uintptr(c.int(2)), c.int(3) != 0)))
	}
	if len(c.words) == 3 {
		return many(must(c.pool().AllocRaw(c.int(2), c.stream(1))))
	}
	ptrs := make([]core.Ptr, len(c.words)-2)
	none(c.pool().AllocRawBatch(rest[int](c, 2), c.stream(1), ptrs))
	return many(ptrs...)
}

func free(c *call) []any {
	switch owner := c.value(0).(type) {
	case core.Arena:
		return none(owner.Free(c.int(1)))
	case core.Framework:
		return none(owner.Free(c.ptr(1)))
	}
	if len(c.words) == 3 {
		return none(c.pool().FreeRaw(c.ptr(2), c.stream(1)))
	}
	return none(c.pool().FreeRawBatch(rest[core.Ptr](c, 2), c.stream(1)))
}

func alloc(c *call) []any {
	switch owner := c.value(0).(type) {
	case core.Scope:
		return one(owner.Alloc(c.int(1), elementBytes, core.BufferOptions{Memory: c.memory(2)}))
	case core.Arena:
		access := map[string]core.Access{"read_write": core.AccessReadWrite, "read": core.AccessRead, "write": core.AccessWrite}
		return one(owner.Alloc(c.int(1), elementBytes, access[c.words[2]]))
	}
	array, err := core.AllocWith[uint32](c.pool(), c.int(1), c.stream(2), core.BufferOptions{Memory: c.memory(3)})
	return one(array.Buffer, err)
}

type guardable interface {
	Read(core.Stream) (core.Guard, error)
	Write(core.Stream) (core.Guard, error)
	ReadBlocking() (core.Guard, error)
	WriteBlocking() (core.Guard, error)
}

func guard[T any](c *call, onStream func(T, core.Stream) (core.Guard, error), blocking func(T) (core.Guard, error)) []any {
	if stream := c.stream(1); stream != 0 {
		return one(onStream(arg[T](c, 0), stream))
	}
	return one(blocking(arg[T](c, 0)))
}

func guardSeveral(c *call) []any {
	var uses []core.Use
	for i := 1; i < len(c.words); i += 2 {
		uses = append(uses, core.Use{Buffer: c.array(i + 1).Buffer, Write: c.words[i] == "write"})
	}
	views := make([]core.View, len(uses))
	results := one(c.stream(0).Guard(uses, views))
	for _, view := range views {
		results = append(results, int(view.Ptr))
	}
	return results
}

func split(c *call) (results []any) {
	if pool, ok := c.value(0).(core.Pool); ok {
		return one(pool.AllocPartitioned(c.int(1), elementBytes, c.ranges(4), c.stream(2), core.BufferOptions{Memory: c.memory(3)}))
	}
	parts := make([]core.Buffer, len(c.words)/2)
	none(c.array(0).Partition(c.ranges(1), parts))
	for _, part := range parts {
		results = append(results, part)
	}
	return results
}

func claim(c *call) []any {
	values := rest[uint32](c, 2)
	staged := must(arg[core.Transaction](c, 0).Alloc(len(values)*elementBytes, c.int(1)))
	copy(unsafe.Slice(*(**uint32)(unsafe.Pointer(&staged.Host)), len(values)), values)
	return many(staged.Device)
}

func launch(c *call) []any {
	var args []any
	for i := 4; i < len(c.words); i += 2 {
		switch c.words[i] {
		case "read":
			args = append(args, core.Read(c.array(i+1)))
		case "write":
			args = append(args, core.Write(c.array(i+1)))
		case "int":
			args = append(args, c.int(i+1))
		case "float":
			args = append(args, float32(c.int(i+1)))
		}
	}
	return none(arg[core.Kernel](c, 0).Launch(c.stream(1), core.Dim{X: c.int(2)}, core.Dim{X: c.int(3)}, args...))
}

func check(c *call) []any {
	a, b := c.int(0), c.int(2)
	if holds := map[string]bool{"==": a == b, "!=": a != b, "<=": a <= b, "%": b != 0 && a%b == 0}; !holds[c.words[1]] {
		panic(fmt.Errorf("they are %d and %d", a, b))
	}
	return nil
}

func bytesOf(values ...uint32) []byte { return must(binary.Append(nil, binary.NativeEndian, values)) }
