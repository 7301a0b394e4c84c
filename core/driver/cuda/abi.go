package cuda

import (
	"structs"

	"github.com/gpupool/gpupool/core/driver"
)

// This file is all that the driver knows of cuda.h. A test checks it against the header.

// need says what a function needs of the thread that calls it.
type need uint8

const (
	// inContext makes the device's context current for the call.
	inContext need = 1 << iota
	// relaxed keeps the call from breaking a capture in global mode, on this thread or another.
	relaxed

	// nothing is for the hot calls that are known to work on any thread as it is.
	nothing need = 0
	// both costs a few hundred nanoseconds, so every call that is slow anyway takes it.
	both = inContext | relaxed
)

// proc is a function of the library. Its symbol carries the version whose signature we use.
type proc struct {
	symbol string
	needs  need
	// version is the CUDA that brought the function, if that is after oldestVersion.
	version int32
	addr    uintptr
}

// since marks a function that older drivers lack. Callers must ask whether it is bound.
func (p *proc) since(version int32) *proc {
	p.version = version
	return p
}

func (p *proc) bound() bool { return p.addr != 0 }

var procs []*proc

func declare(symbol string, needs need) *proc {
	p := &proc{symbol: symbol, needs: needs}
	procs = append(procs, p)
	return p
}

var (
	cuInit             = declare("cuInit", nothing)
	cuDriverGetVersion = declare("cuDriverGetVersion", nothing)
	cuGetErrorName     = declare("cuGetErrorName", nothing)
	cuGetErrorString   = declare("cuGetErrorString", nothing)

	cuDeviceGetCount          = declare("cuDeviceGetCount", nothing)
	cuDeviceGet               = declare("cuDeviceGet", nothing)
	cuDeviceGetName           = declare("cuDeviceGetName", nothing)
	cuDeviceGetAttribute      = declare("cuDeviceGetAttribute", nothing)
	cuDeviceTotalMem          = declare("cuDeviceTotalMem_v2", nothing)
	cuDeviceCanAccessPeer     = declare("cuDeviceCanAccessPeer", nothing)
	cuDevicePrimaryCtxRetain  = declare("cuDevicePrimaryCtxRetain", relaxed)
	cuDevicePrimaryCtxRelease = declare("cuDevicePrimaryCtxRelease_v2", relaxed)

	cuCtxGetCurrent                   = declare("cuCtxGetCurrent", nothing)
	cuCtxPushCurrent                  = declare("cuCtxPushCurrent_v2", nothing)
	cuCtxPopCurrent                   = declare("cuCtxPopCurrent_v2", nothing)
	cuCtxGetDevice                    = declare("cuCtxGetDevice", inContext)
	cuCtxSynchronize                  = declare("cuCtxSynchronize", both)
	cuThreadExchangeStreamCaptureMode = declare("cuThreadExchangeStreamCaptureMode", nothing)

	cuMemGetInfo                  = declare("cuMemGetInfo_v2", both)
	cuMemGetAllocationGranularity = declare("cuMemGetAllocationGranularity", both)
	cuMemAddressReserve           = declare("cuMemAddressReserve", both)
	cuMemAddressFree              = declare("cuMemAddressFree", both)
	cuMemCreate                   = declare("cuMemCreate", both)
	cuMemRelease                  = declare("cuMemRelease", both)
	cuMemMap                      = declare("cuMemMap", both)
	cuMemSetAccess                = declare("cuMemSetAccess", both)
	cuMemUnmap                    = declare("cuMemUnmap", both)
	cuMemAlloc                    = declare("cuMemAlloc_v2", both)
	cuMemFree                     = declare("cuMemFree_v2", both)
	cuMemHostAlloc                = declare("cuMemHostAlloc", both)
	cuMemHostRegister             = declare("cuMemHostRegister_v2", both)
	cuMemHostUnregister           = declare("cuMemHostUnregister", both)
	cuMemFreeHost                 = declare("cuMemFreeHost", both)

	cuStreamCreate           = declare("cuStreamCreate", both)
	cuStreamDestroy          = declare("cuStreamDestroy_v2", both)
	cuStreamSynchronize      = declare("cuStreamSynchronize", both)
	cuStreamGetID            = declare("cuStreamGetId", nothing)
	cuStreamGetCtx           = declare("cuStreamGetCtx", nothing)
	cuStreamGetPrimaryCtx    = declare("cuStreamGetCtx_v2", nothing).since(12050)
	cuStreamIsCapturing      = declare("cuStreamIsCapturing", nothing)
	cuStreamGetCaptureInfo   = declare("cuStreamGetCaptureInfo_v3", nothing).since(12030)
	cuStreamGetCaptureInfoV2 = declare("cuStreamGetCaptureInfo_v2", nothing)

	cuUserObjectCreate      = declare("cuUserObjectCreate", both)
	cuUserObjectRelease     = declare("cuUserObjectRelease", both)
	cuGraphRetainUserObject = declare("cuGraphRetainUserObject", both)

	cuEventCreate      = declare("cuEventCreate", both)
	cuEventDestroy     = declare("cuEventDestroy_v2", both)
	cuEventRecord      = declare("cuEventRecord", nothing)
	cuCtxRecordEvent   = declare("cuCtxRecordEvent", both).since(driver.ContextEventsVersion)
	cuEventQuery       = declare("cuEventQuery", relaxed)
	cuEventSynchronize = declare("cuEventSynchronize", relaxed)
	cuStreamWaitEvent  = declare("cuStreamWaitEvent", nothing)

	cuMemcpyAsync     = declare("cuMemcpyAsync", inContext)
	cuMemcpyPeerAsync = declare("cuMemcpyPeerAsync", inContext)
	cuMemsetD8Async   = declare("cuMemsetD8Async", inContext)
	cuMemsetD16Async  = declare("cuMemsetD16Async", inContext)
	cuMemsetD32Async  = declare("cuMemsetD32Async", inContext)
	cuLaunchHostFunc  = declare("cuLaunchHostFunc", inContext)

	cuModuleLoadDataEx  = declare("cuModuleLoadDataEx", both)
	cuModuleUnload      = declare("cuModuleUnload", both)
	cuModuleGetFunction = declare("cuModuleGetFunction", both)
	cuFuncGetParamInfo  = declare("cuFuncGetParamInfo", both).since(12040)
	cuFuncGetAttribute  = declare("cuFuncGetAttribute", both)
	cuFuncSetAttribute  = declare("cuFuncSetAttribute", both)
	cuLaunchKernel      = declare("cuLaunchKernel", inContext)
)

// result is a CUresult.
type result int32

// Each constant's comment is its name in the header.
const (
	success           result = 0   // CUDA_SUCCESS
	invalidValue      result = 1   // CUDA_ERROR_INVALID_VALUE
	outOfMemory       result = 2   // CUDA_ERROR_OUT_OF_MEMORY
	deinitialized     result = 4   // CUDA_ERROR_DEINITIALIZED
	stubLibrary       result = 34  // CUDA_ERROR_STUB_LIBRARY
	noDevice          result = 100 // CUDA_ERROR_NO_DEVICE
	invalidContext    result = 201 // CUDA_ERROR_INVALID_CONTEXT
	eccUncorrectable  result = 214 // CUDA_ERROR_ECC_UNCORRECTABLE
	linkUncorrectable result = 220 // CUDA_ERROR_NVLINK_UNCORRECTABLE
	contained         result = 226 // CUDA_ERROR_CONTAINED
	notReady          result = 600 // CUDA_ERROR_NOT_READY
	illegalAddress    result = 700 // CUDA_ERROR_ILLEGAL_ADDRESS
	launchTimeout     result = 702 // CUDA_ERROR_LAUNCH_TIMEOUT
	contextDestroyed  result = 709 // CUDA_ERROR_CONTEXT_IS_DESTROYED
	deviceAssert      result = 710 // CUDA_ERROR_ASSERT
	stackError        result = 714 // CUDA_ERROR_HARDWARE_STACK_ERROR
	launchFailed      result = 719 // CUDA_ERROR_LAUNCH_FAILED
	tensorMemoryLeak  result = 721 // CUDA_ERROR_TENSOR_MEMORY_LEAK
	notSupported      result = 801 // CUDA_ERROR_NOT_SUPPORTED
	clientTerminated  result = 810 // CUDA_ERROR_MPS_CLIENT_TERMINATED
	captureImplicit   result = 906 // CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
	externalDevice    result = 911 // CUDA_ERROR_EXTERNAL_DEVICE

	attributeSameAddress    = 91  // CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
	attributeMaxSharedBytes = 97  // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
	attributeHostRegister   = 99  // CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED
	attributeVirtualMemory  = 102 // CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED

	allocationPinned   = 1 // CU_MEM_ALLOCATION_TYPE_PINNED
	locationDevice     = 1 // CU_MEM_LOCATION_TYPE_DEVICE
	accessReadWrite    = 3 // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
	granularityMinimum = 0 // CU_MEM_ALLOC_GRANULARITY_MINIMUM
	hostAllocPortable  = 1 // CU_MEMHOSTALLOC_PORTABLE
	hostAllocMapped    = 2 // CU_MEMHOSTALLOC_DEVICEMAP
	registerPortable   = 1 // CU_MEMHOSTREGISTER_PORTABLE
	registerMapped     = 2 // CU_MEMHOSTREGISTER_DEVICEMAP

	streamNonBlocking  = 1 // CU_STREAM_NON_BLOCKING
	eventDisableTiming = 2 // CU_EVENT_DISABLE_TIMING
	captureModeRelaxed = 2 // CU_STREAM_CAPTURE_MODE_RELAXED
	captureStatusNone  = 0 // CU_STREAM_CAPTURE_STATUS_NONE
	captureStatusLive  = 1 // CU_STREAM_CAPTURE_STATUS_ACTIVE
	userObjectNoSync   = 1 // CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
	userObjectMove     = 1 // CU_GRAPH_USER_OBJECT_MOVE

	jitErrorLog           = 5 // CU_JIT_ERROR_LOG_BUFFER
	jitErrorLogBytes      = 6 // CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
	functionStaticShared  = 1 // CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
	functionDynamicShared = 8 // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
)

// location is a CUmemLocation.
type location struct {
	_        structs.HostLayout
	kind, id int32
}

// allocationProp is a CUmemAllocationProp.
type allocationProp struct {
	_        structs.HostLayout
	kind     int32
	_        int32 // requestedHandleTypes
	location location
	_        uintptr // win32HandleMetaData
	_        [8]byte // allocFlags
}

// accessDesc is a CUmemAccessDesc.
type accessDesc struct {
	_        structs.HostLayout
	location location
	flags    int32
}
