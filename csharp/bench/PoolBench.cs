namespace GpuPool.Bench;

internal sealed class PoolBench(Pool pool) : Workloads
{
    private readonly GpuStream[] _streams = [pool.NewStream(), pool.NewStream()];
    private readonly GpuBuffer<byte> _shared = pool.Alloc<byte>(SmallBytes), _target = pool.Alloc<byte>(LargeBytes);
    private readonly Use[] _uses = [.. Enumerable.Range(0, Guarded).Select(_ => new Use(pool.Alloc<byte>(BlockBytes), true))];
    private readonly View[] _views = new View[Guarded];

    protected override string Subject(string driverCalls) => "gpupool";

    protected override void Alloc(ReadOnlySpan<long> sizes, Span<ulong> ptrs)
    {
        if (sizes is [long size]) ptrs[0] = pool.AllocRaw(size, _streams[0]);
        else pool.AllocRawBatch(sizes, _streams[0], ptrs);
    }

    protected override void Free(ReadOnlySpan<ulong> ptrs)
    {
        if (ptrs is [ulong ptr]) pool.FreeRaw(ptr, _streams[0]);
        else pool.FreeRawBatch(ptrs, _streams[0]);
    }

    protected override void HandOver(int stream) => Write(_shared, _streams[stream]);

    protected override void GuardSeveral() => _streams[0].Guard(_uses, _views).Release();

    protected override void LiveOnce()
    {
        using GpuBuffer<byte> buffer = pool.Alloc<byte>(BlockBytes, _streams[0]);
        Write(buffer, _streams[0]);
    }

    protected override void Upload(ReadOnlySpan<byte> data) => _target.Upload(data, _streams[0]);

    protected override void Synchronize() => Array.ForEach(_streams, stream => stream.Synchronize());

    private static ulong Write(GpuBuffer<byte> buffer, GpuStream stream)
    {
        using WriteGuard<byte> guard = buffer.Write(stream);
        return guard.Ptr;
    }
}
