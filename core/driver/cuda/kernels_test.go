package cuda

import (
	"debug/elf"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryTruncatedCubinIsSpotted(t *testing.T) {
	header := elf.Header64{Version: 124, Shoff: 100, Shnum: 2, Shentsize: 64, Phoff: 228, Phnum: 1, Phentsize: 56}
	copy(header.Ident[:], elf.ELFMAG)
	cubin := make([]byte, 284)
	_, err := binary.Encode(cubin, binary.LittleEndian, header)
	require.NoError(t, err)
	require.False(t, cutShort(cubin))
	for size := len(elf.ELFMAG); size < len(cubin); size++ {
		require.True(t, cutShort(cubin[:size]), size)
	}
}
