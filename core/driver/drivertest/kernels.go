package drivertest

import (
	"encoding/binary"
	"errors"

	"github.com/gpupool/gpupool/core/driver"
)

var kernelScenarios = []scenario{
	{"KernelRuns", kernelRuns},
	{"KernelErrors", kernelErrors},
	{"KernelLoadsInACapture", kernelLoadsInACapture},
}

// PTX has two kernels. ramp(u32 base, u32* out, u16 step) sets out[i] to base + i*step, for each
// thread i of a grid of one dimension. idle() does nothing.
const PTX = `
.version 7.0
.target sm_52
.address_size 64

.visible .entry ramp(.param .u32 base, .param .u64 out, .param .u16 step)
{
	.reg .b16 %h<2>;
	.reg .b32 %r<8>;
	.reg .b64 %rd<4>;
	ld.param.u32 %r1, [base];
	ld.param.u64 %rd1, [out];
	ld.param.u16 %h1, [step];
	cvt.u32.u16 %r2, %h1;
	mov.u32 %r3, %ctaid.x;
	mov.u32 %r4, %ntid.x;
	mov.u32 %r5, %tid.x;
	mad.lo.u32 %r6, %r3, %r4, %r5;
	mad.lo.u32 %r7, %r6, %r2, %r1;
	mul.wide.u32 %rd2, %r6, 4;
	add.u64 %rd3, %rd1, %rd2;
	st.u32 [%rd3], %r7;
	ret;
}

.visible .entry idle()
{
	ret;
}
`

// RampParams lays out the parameters of the kernel ramp.
func RampParams(base uint32, out uint64, step uint16) []byte {
	params := make([]byte, 18)
	binary.NativeEndian.PutUint32(params, base)
	binary.NativeEndian.PutUint64(params[8:], out)
	binary.NativeEndian.PutUint16(params[16:], step)
	return params
}

func (r *rig) module() driver.Module {
	m, err := r.d.LoadModule([]byte(PTX))
	if errors.Is(err, driver.ErrUnsupported) {
		r.ErrorContains(err, "CUDA")
		r.t.Skip(err)
	}
	r.NoError(err)
	r.atEnd(func() error { return r.d.UnloadModule(m) })
	return m
}

// launchRamp returns the bytes that the kernel should write.
func (r *rig) launchRamp(m driver.Module, out uint64, s driver.Stream) (want []byte) {
	f, params, err := r.d.Function(m, "ramp")
	r.NoError(err)
	r.Equal([]driver.Param{{Offset: 0, Bytes: 4}, {Offset: 8, Bytes: 8}, {Offset: 16, Bytes: 2}}, params)
	args := RampParams(1000, out, 3)
	r.NoError(r.d.Launch(f, driver.Shape{Grid: [3]uint32{2, 1, 1}, Block: [3]uint32{32, 1, 1}}, args, s))
	clear(args)
	for i := range uint32(64) {
		want = binary.NativeEndian.AppendUint32(want, 1000+3*i)
	}
	return want
}

func kernelRuns(r *rig) {
	m, addr, s := r.module(), r.memory(1), r.stream()
	want := r.launchRamp(m, addr, s)
	r.Equal(want, r.download(addr, uint64(len(want)), s))

	host, view := r.pinned(uint64(len(want)))
	r.launchRamp(m, host, s)
	idle, params, err := r.d.Function(m, "idle")
	r.NoError(err)
	r.Empty(params)
	one := [3]uint32{1, 1, 1}
	r.NoError(r.d.Launch(idle, driver.Shape{Grid: one, Block: one, SharedBytes: 60 << 10}, nil, s))
	r.NoError(r.d.SynchronizeStream(s))
	r.Equal(want, view)
}

func kernelErrors(r *rig) {
	m := r.module()
	_, _, err := r.d.Function(m, "absent")
	r.ErrorContains(err, "absent")
	_, err = r.d.LoadModule([]byte(PTX + ".visible .entry broken() { frobnicate; }"))
	r.ErrorContains(err, "frobnicate", "the error should carry the compiler's log")
	_, err = r.d.LoadModule([]byte("\x7fELF\x02\x01\x01"))
	r.ErrorContains(err, "cut short")

	idle, _, err := r.d.Function(m, "idle")
	r.NoError(err)
	r.Error(r.d.Launch(idle, driver.Shape{Grid: [3]uint32{1, 1, 1}, Block: [3]uint32{4096, 1, 1}}, nil, r.stream()))
	r.NoError(r.d.Fault())
}

func kernelLoadsInACapture(r *rig) {
	s, addr := r.foreignStream(), r.memory(1)
	var want []byte
	g := r.capture(s, func() { want = r.launchRamp(r.module(), addr, s) })
	r.atEnd(g.Destroy)
	r.replay(g, s)
	r.Equal(want, r.download(addr, uint64(len(want)), s))
}
