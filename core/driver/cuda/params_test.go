package cuda

import (
	"bytes"
	_ "embed"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gpupool/gpupool/core/driver"
)

var (
	//go:embed testdata/params.ptx
	paramsPTX []byte
	//go:embed testdata/params-12.2.cubin
	olderCubin []byte
	//go:embed testdata/params-12.9.cubin
	newerCubin []byte
)

func layout(offsetsAndSizes ...int) (params []driver.Param) {
	for i := 0; i < len(offsetsAndSizes); i += 2 {
		params = append(params, driver.Param{Offset: offsetsAndSizes[i], Bytes: offsetsAndSizes[i+1]})
	}
	return params
}

func TestSignaturesAreReadAsTheAssemblerLaysThemOut(t *testing.T) {
	want := signatures{
		"bare":        nil,
		"mixed":       layout(0, 1, 8, 8, 16, 2, 32, 24, 56, 4, 60, 1, 64, 8, 72, 12, 88, 8),
		"mixed_large": layout(0, 4, 8, 0x5000, 0x5008, 2),
	}
	for name, image := range map[string][]byte{"PTX": paramsPTX, "12.2": olderCubin, "12.9": newerCubin} {
		require.Equal(t, want, readSignatures(image), name)
	}
}

func TestSignaturesAreNotGuessed(t *testing.T) {
	for _, image := range []string{
		".entry k(.param .texref t) {}",
		".entry k(.param .u32 a, .param .b8 open[]) {}",
		".entry k(.param .b8 square[2][2]) {}",
		fatbinMagic + ".entry k(.param .u32 a) {}",
	} {
		require.Empty(t, readSignatures([]byte(image)), image)
	}
	unknownKind := bytes.ReplaceAll(olderCubin, []byte{formatSized, kindParam, 12, 0}, []byte{formatSized, 0x7f, 12, 0})
	require.NotContains(t, readSignatures(unknownKind), "mixed")
}

func TestADamagedCubinIsReadWithinBounds(t *testing.T) {
	damaged := bytes.Clone(olderCubin)
	for i := range damaged {
		if inConstants := 0x800 < i && i < 0x7500; !inConstants {
			damaged[i] ^= 0xff
			require.NotPanics(t, func() { readSignatures(damaged) }, "byte %d", i)
			damaged[i] ^= 0xff
		}
	}
}
