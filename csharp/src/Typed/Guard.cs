namespace GpuPool;

/// <summary>A <see cref="Guard"/> on one typed buffer.</summary>
public abstract class Guard<T> : Guard where T : unmanaged
{
    private readonly ulong _knownPtr; // or zero, if the library must be asked

    private protected Guard(ulong handle, ulong ptr, GpuBuffer<T> buffer, GpuStream stream)
        : base(handle, owned: true, buffer, stream) => (_knownPtr, Count) = (ptr, buffer.Count);

    private protected Guard(Guard untyped, long count) : base(untyped) => Count = count;

    /// <summary>The number of elements.</summary>
    public long Count { get; }

    /// <inheritdoc cref="Guard.Ptr"/>
    public new ulong Ptr => _knownPtr == 0 || HasEnded ? base.Ptr : _knownPtr;

    private protected unsafe Span<T> HostSpan => Count <= int.MaxValue
        ? new((void*)HostPtr, (int)Count)
        : throw new GpuInvalidArgumentException($"{Count} elements do not fit in a span: use {nameof(HostPtr)}");
}

/// <summary>Permission to read a typed buffer.</summary>
public sealed class ReadGuard<T> : Guard<T> where T : unmanaged
{
    internal ReadGuard(ulong handle, ulong ptr, GpuBuffer<T> buffer, GpuStream stream) : base(handle, ptr, buffer, stream) { }

    internal ReadGuard(Guard untyped, long count) : base(untyped, count) { }

    /// <summary>The elements of a pinned buffer under a blocking guard. They are good until the release.</summary>
    public ReadOnlySpan<T> Span => HostSpan;
}

/// <summary>Permission to read and write a typed buffer.</summary>
public sealed class WriteGuard<T> : Guard<T> where T : unmanaged
{
    internal WriteGuard(ulong handle, ulong ptr, GpuBuffer<T> buffer, GpuStream stream) : base(handle, ptr, buffer, stream) { }

    internal WriteGuard(Guard untyped, long count) : base(untyped, count) { }

    /// <inheritdoc cref="ReadGuard{T}.Span"/>
    public Span<T> Span => HostSpan;
}
