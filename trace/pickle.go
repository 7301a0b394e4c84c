package trace

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/nlpodyssey/gopickle/pickle"
)

// pickleMagic begins a pickle of protocol 2 or later, and no UTF-8 text.
const pickleMagic = "\x80"

// What decoding costs in memory, roughly, and how much of that a file may ask for.
const (
	valueCost      = 24
	containerCost  = 256
	maxCostPerByte = 64
	maxCost        = 4 << 30
)

var errCutPickle = errors.New("the snapshot is cut short, and a pickle cannot be read in part")

// opcode is the layout of a pickle instruction.
type opcode struct {
	cost         int // zero for an instruction that plain data has no use for
	operandBytes int
	// counts says that the operand is the length of what follows it.
	counts bool
}

const (
	stopOpcode  = '.'
	frameOpcode = 0x95
)

// plainOpcodes are those that build numbers, strings, lists, tuples and dictionaries.
var plainOpcodes = func() (table [256]opcode) {
	for codes, layout := range map[string]opcode{
		"(]})t\x85\x86\x87":    {cost: containerCost},
		".Naesu01\x88\x89\x94": {cost: valueCost},
		"Khq\x80":              {cost: valueCost, operandBytes: 1},
		"M":                    {cost: valueCost, operandBytes: 2},
		"Jjr":                  {cost: valueCost, operandBytes: 4},
		"G":                    {cost: valueCost, operandBytes: 8},
		"C\x8a\x8c":            {cost: valueCost, operandBytes: 1, counts: true},
		"BX":                   {cost: valueCost, operandBytes: 4, counts: true},
		"\x8d\x8e\x95":         {cost: valueCost, operandBytes: 8, counts: true},
	} {
		for _, code := range []byte(codes) {
			table[code] = layout
		}
	}
	return table
}()

// unpickle decodes plain data. The decoder cannot run Python, but it believes every length that
// a file states, and panics at some malformed ones.
func unpickle(file []byte) (value any, err error) {
	if err := vetPickle(file); err != nil {
		return nil, err
	}
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
		if err != nil {
			err = fmt.Errorf("the pickle is damaged: %w", err)
		}
	}()
	decoder := pickle.NewUnpickler(bytes.NewReader(file))
	return decoder.Load()
}

// vetPickle checks that a pickle names no class or function, states no length beyond its end,
// and decodes into a bounded amount of memory.
func vetPickle(file []byte) error {
	budget := min(maxCost, 1<<20+maxCostPerByte*int64(len(file)))
	for rest := file; len(rest) > 0; {
		code := rest[0]
		op := plainOpcodes[code]
		budget -= int64(op.cost)
		switch {
		case code == stopOpcode:
			return nil
		case op.cost == 0:
			return fmt.Errorf("byte %d: the pickle has the instruction %#02x, which is not plain data; "+
				"a snapshot from torch.cuda.memory._dump_snapshot has none", len(file)-len(rest), code)
		case budget < 0:
			return errors.New("the pickle would take too much memory to decode; record with a smaller max_entries")
		case len(rest) <= op.operandBytes:
			return errCutPickle
		}
		var operand [8]byte
		copy(operand[:], rest[1:1+op.operandBytes])
		rest = rest[1+op.operandBytes:]
		switch length := binary.LittleEndian.Uint64(operand[:]); {
		case op.counts && length > uint64(len(rest)):
			return errCutPickle
		case op.counts && code != frameOpcode: // a frame holds instructions
			rest = rest[length:]
		}
	}
	return errCutPickle
}
