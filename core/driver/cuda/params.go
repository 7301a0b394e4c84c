package cuda

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpupool/gpupool/core/driver"
)

// Drivers before CUDA 12.4 do not tell a kernel's parameters, so they are read from the image.

// signatures holds the parameters of each kernel whose declaration was understood, by name.
type signatures map[string][]driver.Param

// readSignatures understands PTX and cubins. It finds nothing in any other image.
func readSignatures(image []byte) signatures {
	if bytes.HasPrefix(image, []byte(elf.ELFMAG)) {
		return cubinSignatures(image)
	}
	if bytes.HasPrefix(image, []byte(fatbinMagic)) { // it may hold PTX that is not the code in use
		return nil
	}
	return ptxSignatures(unix.ByteSliceToString(image))
}

const fatbinMagic = "\x50\xed\x55\xba"

var (
	ptxCommentOrString = regexp.MustCompile(`(?s)//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"`)
	ptxEntry           = regexp.MustCompile(`\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?`)
	// The groups are the alignment, the type's bits and an array's length. An alignment after .ptr
	// is that of the memory pointed to.
	ptxParam = regexp.MustCompile(`^\s*\.param\s*(?:\.align\s+(\w+)\s*)?\.[bsuf](8|16|32|64|128)\b` +
		`\s*(?:\.ptr\b[^\[]*|[\w$%]+\s*(?:\[\s*(\w+)\s*\]\s*)?)$`)
)

func ptxSignatures(text string) signatures {
	found := signatures{}
	for _, entry := range ptxEntry.FindAllStringSubmatch(ptxCommentOrString.ReplaceAllString(text, " "), -1) {
		if params, ok := ptxParams(entry[2]); ok {
			found[strings.Clone(entry[1])] = params
		}
	}
	return found
}

func ptxParams(list string) (params []driver.Param, ok bool) {
	if strings.TrimSpace(list) == "" {
		return nil, true
	}
	end := 0
	for declaration := range strings.SplitSeq(list, ",") {
		parts := ptxParam.FindStringSubmatch(declaration)
		if parts == nil {
			return nil, false
		}
		width := ptxNumber(parts[2]) / 8
		align, count := ptxNumber(parts[1]), ptxNumber(parts[3])
		if align == 0 || count == 0 {
			return nil, false
		}
		align = max(align, width)
		offset := (end + align - 1) / align * align
		params, end = append(params, driver.Param{Offset: offset, Bytes: width * count}), offset+width*count
	}
	return params, true
}

// ptxNumber is 1 for a number that is left out, and 0 for one that is not understood.
func ptxNumber(text string) int {
	if text == "" {
		return 1
	}
	n, err := strconv.ParseUint(strings.TrimSuffix(text, "U"), 0, 16)
	if err != nil {
		return 0
	}
	return int(n)
}

// cubinSignatures reads the section .nv.info.NAME that each function has.
func cubinSignatures(image []byte) signatures {
	var header elf.Header64
	if !decodeAt(image, 0, &header) {
		return nil
	}
	section := func(index uint16) (name uint32, data []byte) {
		var s elf.Section64
		if !decodeAt(image, header.Shoff+uint64(index)*uint64(header.Shentsize), &s) ||
			s.Off > uint64(len(image)) || s.Size > uint64(len(image))-s.Off {
			return 0, nil
		}
		return s.Name, image[s.Off:][:s.Size]
	}
	_, names := section(header.Shstrndx)
	found := signatures{}
	for i := range header.Shnum {
		nameAt, data := section(i)
		name := unix.ByteSliceToString(names[min(int(nameAt), len(names)):])
		if kernel, ok := strings.CutPrefix(name, ".nv.info."); ok {
			if params, ok := cubinParams(data); ok {
				found[kernel] = params
			}
		}
	}
	return found
}

func decodeAt(image []byte, offset uint64, into any) bool {
	_, err := binary.Decode(image[min(offset, uint64(len(image))):], binary.LittleEndian, into)
	return err == nil
}

// An info section is a list of attributes: a byte of format, a byte of kind and 16 bits of value.
// NVIDIA does not document them. The names are those that cuobjdump prints.
const (
	formatSized    = 0x04 // EIFMT_SVAL: the value is the length of what follows
	kindParam      = 0x17 // EIATTR_KPARAM_INFO
	kindParamBytes = 0x19 // EIATTR_CBANK_PARAM_SIZE
	kindLargeParam = 0x45 // EIATTR_KPARAM_INFO_V2, if the parameters exceed 4 KiB
)

func cubinParams(info []byte) (params []driver.Param, ok bool) {
	byOrdinal, totalBytes := map[int]driver.Param{}, 0
	for len(info) >= 4 {
		format, kind, value := info[0], info[1], int(binary.LittleEndian.Uint16(info[2:]))
		info = info[4:]
		if kind == kindParamBytes {
			totalBytes = value
		}
		if format != formatSized {
			continue
		}
		if value > len(info) {
			return nil, false
		}
		var p struct {
			_               uint32
			Ordinal, Offset uint16
			Packed          uint32
		}
		if (kind == kindParam || kind == kindLargeParam) && decodeAt(info[:value], 0, &p) {
			size := p.Packed >> 18
			if kind == kindLargeParam {
				size = p.Packed & 0xffff
			}
			byOrdinal[int(p.Ordinal)] = driver.Param{Offset: int(p.Offset), Bytes: int(size)}
		}
		info = info[value:]
	}
	// A launch with too few parameters would have CUDA read stray memory, so all must add up.
	end := 0
	for ordinal := range len(byOrdinal) {
		p := byOrdinal[ordinal]
		if p.Bytes == 0 || p.Offset < end {
			return nil, false
		}
		params, end = append(params, p), p.Offset+p.Bytes
	}
	return params, end == totalBytes
}
