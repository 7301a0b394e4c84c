namespace GpuPool;

/// <summary>A failure that the library reported. Each <see cref="GpuPool.Code"/> has a subclass.</summary>
public partial class GpuException(Code code, string message) : Exception(message)
{
    /// <summary>The kind of failure.</summary>
    public Code Code { get; } = code;
}
