using System.Collections;

namespace GpuPool;

public unsafe partial class Pool
{
    /// <inheritdoc cref="Alloc(long, long, GpuStream, BufferOptions)"/>
    public GpuBuffer<T> Alloc<T>(long count, GpuStream? stream = null, BufferOptions options = default)
        where T : unmanaged => new(Alloc(count, sizeof(T), stream, options), count);

    /// <inheritdoc cref="Wrap(ulong, long, long, GpuStream, BufferOptions, Notice)"/>
    public GpuBuffer<T> Wrap<T>(
        ulong ptr, long count, GpuStream? stream = null, BufferOptions options = default, Notice? release = null)
        where T : unmanaged => new(Wrap(ptr, count, sizeof(T), stream, options, release), count);

    /// <inheritdoc cref="AllocPartitioned(long, long, ReadOnlySpan{GpuRange}, GpuStream, BufferOptions)"/>
    public Partitioned<T> AllocPartitioned<T>(
        long count, ReadOnlySpan<GpuRange> ranges, GpuStream? stream = null, BufferOptions options = default)
        where T : unmanaged => new(AllocPartitioned(count, sizeof(T), ranges, stream, options), ranges.ToArray());
}

public unsafe partial class Scope
{
    /// <inheritdoc cref="Alloc(long, long, BufferOptions)"/>
    public GpuBuffer<T> Alloc<T>(long count, BufferOptions options = default)
        where T : unmanaged => new(Alloc(count, sizeof(T), options), count);
}

public unsafe partial class Arena
{
    /// <inheritdoc cref="Alloc(long, long, Access)"/>
    public GpuBuffer<T> Alloc<T>(long count, Access access = Access.ReadWrite)
        where T : unmanaged => new(Alloc(count, sizeof(T), access), count);
}

/// <summary>A <see cref="Partitioned"/> buffer that is a list of its typed parts.</summary>
public sealed class Partitioned<T> : Partitioned, IReadOnlyList<GpuBuffer<T>> where T : unmanaged
{
    private readonly GpuRange[] _ranges;

    internal Partitioned(Partitioned untyped, GpuRange[] ranges) : base(untyped) => _ranges = ranges;

    /// <inheritdoc cref="Partitioned.Count"/>
    public new int Count => _ranges.Length;

    /// <inheritdoc cref="Partitioned.Part"/>
    public GpuBuffer<T> this[int index] => new(Part(index), _ranges[index].Count);

    /// <inheritdoc/>
    public IEnumerator<GpuBuffer<T>> GetEnumerator()
    {
        for (int i = 0; i < Count; i++) yield return this[i];
    }

    IEnumerator IEnumerable.GetEnumerator() => GetEnumerator();
}
