namespace GpuPool;

public partial class GpuBuffer
{
    /// <summary>The type of the elements. An untyped buffer holds mere bytes.</summary>
    internal virtual Type ElementType => typeof(byte);

    /// <summary>Returns this buffer with a type for its elements. Disposing either ends both.</summary>
    /// <exception cref="GpuInvalidArgumentException">The elements are of another size.</exception>
    public unsafe GpuBuffer<T> As<T>() where T : unmanaged
    {
        BufferInfo info = Info();
        if (info.ElementBytes != sizeof(T))
        {
            throw new GpuInvalidArgumentException(
                $"the buffer's elements have {info.ElementBytes} bytes, and {typeof(T).Name} has {sizeof(T)}");
        }
        return new(this, info.Count);
    }
}

/// <summary>A <see cref="GpuBuffer"/> whose elements are of type <typeparamref name="T"/>.</summary>
public sealed class GpuBuffer<T> : GpuBuffer where T : unmanaged
{
    internal GpuBuffer(GpuBuffer untyped, long count) : base(untyped) => Count = count;

    /// <summary>The number of elements.</summary>
    public long Count { get; }

    internal override Type ElementType => typeof(T);

    /// <inheritdoc cref="GpuBuffer.Upload"/>
    public void Upload(ReadOnlySpan<T> data, GpuStream stream, long offset = 0) => UploadElements(data, stream, offset);

    /// <inheritdoc cref="GpuBuffer.Download"/>
    public void Download(Span<T> destination, long offset = 0) => DownloadElements(destination, offset);

    /// <summary>Waits for the last write, and returns every element.</summary>
    public T[] Download()
    {
        if (Count > Array.MaxLength)
            throw new GpuInvalidArgumentException($"{Count} elements do not fit in an array: download a range at a time");
        T[] elements = GC.AllocateUninitializedArray<T>((int)Count);
        Download(elements.AsSpan());
        return elements;
    }

    /// <summary>Sets every element to <paramref name="value"/>, in the stream's order.</summary>
    public void Fill(T value, GpuStream stream) => FillElements<T>(new(in value), stream);

    /// <summary>Sets <paramref name="count"/> elements from <paramref name="offset"/> on, in the stream's order.</summary>
    public void FillRange(T value, GpuStream stream, long offset, long count) =>
        FillRangeElements<T>(new(in value), stream, offset, count);

    /// <inheritdoc cref="GpuBuffer.CopyFrom"/>
    /// <exception cref="GpuInvalidArgumentException">The elements are of another type, and neither side holds bytes.</exception>
    public new void CopyFrom(GpuBuffer source, GpuStream stream) => base.CopyFrom(Matching(source), stream);

    /// <inheritdoc cref="GpuBuffer.CopyRange"/>
    /// <exception cref="GpuInvalidArgumentException">The elements are of another type, and neither side holds bytes.</exception>
    public new void CopyRange(GpuBuffer source, GpuStream stream, long offset, long sourceOffset, long count) =>
        base.CopyRange(Matching(source), stream, offset, sourceOffset, count);

    /// <inheritdoc cref="GpuBuffer.Read"/>
    public new ReadGuard<T> Read(GpuStream stream) => new(Acquire(stream, write: false, out ulong ptr), ptr, this, stream);

    /// <inheritdoc cref="GpuBuffer.Write"/>
    public new WriteGuard<T> Write(GpuStream stream) => new(Acquire(stream, write: true, out ulong ptr), ptr, this, stream);

    /// <inheritdoc cref="GpuBuffer.ReadBlocking"/>
    public new ReadGuard<T> ReadBlocking() => new(base.ReadBlocking(), Count);

    /// <inheritdoc cref="GpuBuffer.WriteBlocking"/>
    public new WriteGuard<T> WriteBlocking() => new(base.WriteBlocking(), Count);

    /// <inheritdoc cref="GpuBuffer.IntoRead"/>
    public new ReadGuard<T> IntoRead(GpuStream stream) => new(base.IntoRead(stream), Count);

    /// <inheritdoc cref="GpuBuffer.IntoReadBlocking"/>
    public new ReadGuard<T> IntoReadBlocking() => new(base.IntoReadBlocking(), Count);

    /// <inheritdoc cref="GpuBuffer.Partition"/>
    public GpuBuffer<T>[] Partition(ReadOnlySpan<GpuRange> ranges)
    {
        var untyped = new GpuBuffer[ranges.Length];
        Partition(ranges, untyped);
        var parts = new GpuBuffer<T>[ranges.Length];
        for (int i = 0; i < parts.Length; i++) parts[i] = new(untyped[i], ranges[i].Count);
        return parts;
    }

    private static GpuBuffer Matching(GpuBuffer source)
    {
        ArgumentNullException.ThrowIfNull(source);
        Type theirs = source.ElementType;
        if (theirs == typeof(T) || theirs == typeof(byte) || typeof(T) == typeof(byte)) return source;
        throw new GpuInvalidArgumentException(
            $"the source holds {theirs.Name}, and the buffer {typeof(T).Name}: to copy the bits, pass source.As<{typeof(T).Name}>()");
    }

    // The call that guards several buffers also gives their addresses, which saves asking.
    private unsafe ulong Acquire(GpuStream stream, bool write, out ulong ptr)
    {
        ArgumentNullException.ThrowIfNull(stream);
        gpupool_use use = new Use(this, write).ToNative();
        View view;
        ulong guard;
        Status.Check(Native.gpupool_stream_guard(stream.NativeHandle, &use, 1, &view, 1, &guard));
        ptr = view.Ptr;
        return guard;
    }
}
