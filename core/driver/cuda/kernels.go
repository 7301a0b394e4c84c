package cuda

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

// kernels keeps the parameters of each function, as a launch passes the address of every one.
type kernels struct {
	mu    sync.RWMutex
	known map[driver.Function]kernel
	// declared stands in for cuFuncGetParamInfo, where the driver lacks that.
	declared map[driver.Module]signatures
}

type kernel struct {
	module driver.Module
	params []driver.Param
}

func (d *device) LoadModule(image []byte) (driver.Module, error) {
	if cutShort(image) {
		return 0, fmt.Errorf("the cubin is cut short, at %d bytes", len(image))
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	terminated := slices.Concat(image, []byte{0})
	log := make([]byte, 16<<10)
	options := [...]int32{jitErrorLog, jitErrorLogBytes}
	values := [...]uintptr{pin(&pinner, &log[0]), uintptr(len(log))}
	module, err := d.get(cuModuleLoadDataEx,
		pin(&pinner, &terminated[0]), uintptr(len(options)), pin(&pinner, &options), pin(&pinner, &values))
	if text := strings.TrimSpace(unix.ByteSliceToString(log)); err != nil && text != "" {
		return 0, fmt.Errorf("%w\n%s", err, text)
	}
	if err == nil && !cuFuncGetParamInfo.bound() {
		declared := readSignatures(image)
		d.kernels.mu.Lock()
		defer d.kernels.mu.Unlock()
		d.kernels.declared[driver.Module(module.value)] = declared
	}
	return driver.Module(module.value), err
}

// cutShort spots a truncated cubin, past whose end CUDA would read, as it is not told the size.
// A cubin's tables come last. elf.NewFile is of no use, for it refuses those of older toolkits.
func cutShort(image []byte) bool {
	if !bytes.HasPrefix(image, []byte(elf.ELFMAG)) {
		return false
	}
	var header elf.Header64
	if _, err := binary.Decode(image, binary.LittleEndian, &header); err != nil {
		return true
	}
	size := uint64(len(image))
	fits := func(offset uint64, count, entryBytes uint16) bool {
		return offset <= size && uint64(count)*uint64(entryBytes) <= size-offset
	}
	return !fits(header.Shoff, header.Shnum, header.Shentsize) || !fits(header.Phoff, header.Phnum, header.Phentsize)
}

func (d *device) UnloadModule(m driver.Module) error {
	d.kernels.mu.Lock()
	maps.DeleteFunc(d.kernels.known, func(_ driver.Function, k kernel) bool { return k.module == m })
	delete(d.kernels.declared, m)
	d.kernels.mu.Unlock()
	return d.call(cuModuleUnload, uintptr(m))
}

func (d *device) Function(m driver.Module, name string) (driver.Function, []driver.Param, error) {
	f, err := d.lookUp(m, name)
	if err != nil {
		return 0, nil, fmt.Errorf("cannot find kernel %q: %w", name, err)
	}
	params, err := d.params(m, name, f)
	if err == nil {
		err = d.allowAllSharedMemory(f)
	}
	if err != nil {
		return 0, nil, err
	}
	d.kernels.mu.Lock()
	defer d.kernels.mu.Unlock()
	d.kernels.known[f] = kernel{m, params}
	return f, slices.Clone(params), nil
}

func (d *device) lookUp(m driver.Module, name string) (driver.Function, error) {
	terminated, err := unix.BytePtrFromString(name)
	if err != nil {
		return 0, errors.New("its name contains a zero byte")
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	f, err := d.get(cuModuleGetFunction, uintptr(m), pin(&pinner, terminated))
	return driver.Function(f.value), err
}

func (d *device) params(m driver.Module, name string, f driver.Function) ([]driver.Param, error) {
	if cuFuncGetParamInfo.bound() {
		return d.askParams(f)
	}
	d.kernels.mu.RLock()
	defer d.kernels.mu.RUnlock()
	params, ok := d.kernels.declared[m][name]
	if !ok {
		return nil, fmt.Errorf("cannot read the parameters of kernel %q from its image, "+
			"which before CUDA 12.4 must be PTX or a cubin, with numbers and arrays as parameters: %w", name, driver.ErrUnsupported)
	}
	return params, nil
}

// askParams asks for one after another until CUDA refuses, as no call gives their number.
func (d *device) askParams(f driver.Function) ([]driver.Param, error) {
	s := borrow()
	defer s.release()
	offset, size := &s.cells[0], &s.cells[1]
	var params []driver.Param
	for {
		r := d.try(cuFuncGetParamInfo, cuFuncGetParamInfo.needs,
			uintptr(f), uintptr(len(params)), offset.addr(), size.addr())
		switch r {
		case success:
			params = append(params, driver.Param{Offset: int(offset.value), Bytes: int(size.value)})
		case invalidValue:
			return params, nil
		default:
			return nil, d.check(cuFuncGetParamInfo, r)
		}
	}
}

// allowAllSharedMemory lifts the limit of 48 KiB that launches have by default.
func (d *device) allowAllSharedMemory(f driver.Function) error {
	limit, err := d.attribute(attributeMaxSharedBytes)
	if err != nil {
		return err
	}
	static, err := d.getInt(cuFuncGetAttribute, functionStaticShared, uintptr(f))
	if err != nil {
		return err
	}
	return d.call(cuFuncSetAttribute, uintptr(f), functionDynamicShared, uintptr(limit-static))
}

func (d *device) Launch(f driver.Function, shape driver.Shape, params []byte, stream driver.Stream) error {
	d.kernels.mu.RLock()
	k, ok := d.kernels.known[f]
	d.kernels.mu.RUnlock()
	if !ok {
		return errors.New("the kernel's module is not loaded")
	}
	s := borrow()
	defer s.release()
	s.bytes, s.words = append(s.bytes[:0], params...), s.words[:0]
	for _, p := range k.params {
		s.words = append(s.words, addressOf(&s.bytes[p.Offset]))
	}
	var addresses uintptr
	if len(s.words) > 0 {
		addresses = addressOf(&s.words[0])
	}
	return d.call(cuLaunchKernel, uintptr(f),
		uintptr(shape.Grid[0]), uintptr(shape.Grid[1]), uintptr(shape.Grid[2]),
		uintptr(shape.Block[0]), uintptr(shape.Block[1]), uintptr(shape.Block[2]),
		uintptr(shape.SharedBytes), uintptr(stream), addresses, 0)
}
