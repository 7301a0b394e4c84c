namespace GpuPool.Bench;

/// <summary>The peer: the CUDA driver by P/Invoke, with a memory pool that never gives memory back.</summary>
internal sealed partial class DriverBench : Workloads
{
    private const string Cuda = "libcuda.so.1";
    private const int StreamNonBlocking = 1, EventDisableTiming = 2, ReleaseThreshold = 4;

    private readonly nint[] _streams = new nint[2];
    private readonly nint _event;
    private readonly ulong _target;

    public DriverBench(int ordinal)
    {
        Check(cuDeviceGet(out int device, ordinal));
        Check(cuDevicePrimaryCtxRetain(out nint context, device));
        Check(cuCtxSetCurrent(context));
        Check(cuDeviceGetDefaultMemPool(out nint memoryPool, device));
        Check(cuMemPoolSetAttribute(memoryPool, ReleaseThreshold, ulong.MaxValue));
        foreach (ref nint stream in _streams.AsSpan()) Check(cuStreamCreate(out stream, StreamNonBlocking));
        Check(cuEventCreate(out _event, EventDisableTiming));
        Check(cuMemAllocAsync(out _target, LargeBytes, _streams[0]));
    }

    protected override string Subject(string driverCalls) => driverCalls;

    protected override void Alloc(ReadOnlySpan<long> sizes, Span<ulong> ptrs)
    {
        for (int i = 0; i < sizes.Length; i++) Check(cuMemAllocAsync(out ptrs[i], (nuint)sizes[i], _streams[0]));
    }

    protected override void Free(ReadOnlySpan<ulong> ptrs)
    {
        foreach (ulong ptr in ptrs) Check(cuMemFreeAsync(ptr, _streams[0]));
    }

    protected override void HandOver(int stream) => WaitAndRecord(_streams[stream], 1);

    protected override void GuardSeveral() => WaitAndRecord(_streams[0], Guarded);

    protected override void LiveOnce()
    {
        Check(cuMemAllocAsync(out ulong ptr, BlockBytes, _streams[0]));
        Check(cuEventRecord(_event, _streams[0]));
        Check(cuMemFreeAsync(ptr, _streams[0]));
    }

    protected override void Upload(ReadOnlySpan<byte> data) =>
        Check(cuMemcpyHtoDAsync_v2(_target, data, (nuint)data.Length, _streams[0]));

    protected override void Synchronize() => Array.ForEach(_streams, stream => Check(cuStreamSynchronize(stream)));

    private void WaitAndRecord(nint stream, int buffers)
    {
        for (int i = 0; i < buffers; i++) Check(cuStreamWaitEvent(stream, _event, 0));
        Check(cuEventRecord(_event, stream));
    }

    private static void Check(int result, [CallerArgumentExpression(nameof(result))] string call = "")
    {
        if (result != 0) throw new InvalidOperationException($"{call} returned {result}");
    }

    [LibraryImport(Cuda)] private static partial int cuDeviceGet(out int device, int ordinal);
    [LibraryImport(Cuda)] private static partial int cuDevicePrimaryCtxRetain(out nint context, int device);
    [LibraryImport(Cuda)] private static partial int cuCtxSetCurrent(nint context);
    [LibraryImport(Cuda)] private static partial int cuDeviceGetDefaultMemPool(out nint pool, int device);
    [LibraryImport(Cuda)] private static partial int cuMemPoolSetAttribute(nint pool, int attribute, in ulong value);
    [LibraryImport(Cuda)] private static partial int cuMemAllocAsync(out ulong ptr, nuint bytes, nint stream);
    [LibraryImport(Cuda)] private static partial int cuMemFreeAsync(ulong ptr, nint stream);
    [LibraryImport(Cuda)] private static partial int cuMemcpyHtoDAsync_v2(ulong to, ReadOnlySpan<byte> from, nuint bytes, nint stream);
    [LibraryImport(Cuda)] private static partial int cuStreamCreate(out nint stream, uint flags);
    [LibraryImport(Cuda)] private static partial int cuStreamSynchronize(nint stream);
    [LibraryImport(Cuda)] private static partial int cuStreamWaitEvent(nint stream, nint cuEvent, uint flags);
    [LibraryImport(Cuda)] private static partial int cuEventCreate(out nint cuEvent, uint flags);
    [LibraryImport(Cuda)] private static partial int cuEventRecord(nint cuEvent, nint stream);
}
