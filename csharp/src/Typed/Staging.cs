namespace GpuPool;

public unsafe partial class GpuTransaction
{
    /// <summary>Returns room for <paramref name="count"/> elements on both sides.</summary>
    /// <remarks><inheritdoc cref="Alloc(long, long)" path="/summary"/></remarks>
    public Staged<T> Alloc<T>(int count, long align = 0) where T : unmanaged
    {
        Staged staged = Alloc((long)count * sizeof(T), align);
        return new(new Span<T>((void*)staged.Host, count), staged.Device);
    }

    /// <inheritdoc cref="Put(ReadOnlySpan{byte}, long)"/>
    public ulong Put<T>(ReadOnlySpan<T> data, long align = 0) where T : unmanaged => PutElements(data, align);
}

/// <summary>Staged elements, good until their transaction ends.</summary>
public readonly ref struct Staged<T> where T : unmanaged
{
    internal Staged(Span<T> host, ulong device)
    {
        Host = host;
        Device = device;
    }

    /// <inheritdoc cref="Staged.Host"/>
    public Span<T> Host { get; }

    /// <inheritdoc cref="Staged.Device"/>
    public ulong Device { get; }
}
