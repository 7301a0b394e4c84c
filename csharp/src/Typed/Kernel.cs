using System.Text;

namespace GpuPool;

public partial class Pool
{
    /// <summary>Loads PTX. If it does not compile, the exception has the compiler's log.</summary>
    public GpuModule LoadModule(string ptx) => LoadModule(Encoding.UTF8.GetBytes(ptx));
}

public partial class Kernel
{
    /// <summary>Queues the kernel with no dynamic shared memory, and guards its buffers for this launch.</summary>
    /// <remarks><see cref="LaunchWith"/> takes a span, and so allocates nothing.</remarks>
    /// <example><c>kernel.Launch(stream, blocks, 256, Arg.Read(x), Arg.Write(y), count);</c></example>
    public void Launch(GpuStream stream, Dim grid, Dim block, params Arg[] args) => LaunchWith(stream, grid, block, 0, args);
}

public readonly partial record struct Arg
{
    /// <summary>A buffer that the kernel reads.</summary>
    public static Arg Read(GpuBuffer buffer) => new() { Kind = ArgKind.Read, Buffer = buffer };

    /// <summary>A buffer that the kernel writes, and may read.</summary>
    public static Arg Write(GpuBuffer buffer) => new() { Kind = ArgKind.Write, Buffer = buffer };

    /// <summary>Passes an integer, in the parameter's width.</summary>
    public static implicit operator Arg(long value) => new() { Kind = ArgKind.Int, Int = value };

    /// <inheritdoc cref="implicit operator Arg(long)"/>
    public static implicit operator Arg(int value) => (long)value;

    /// <inheritdoc cref="implicit operator Arg(long)"/>
    public static implicit operator Arg(uint value) => (long)value;

    /// <inheritdoc cref="implicit operator Arg(long)"/>
    public static implicit operator Arg(ushort value) => (long)value;

    /// <inheritdoc cref="implicit operator Arg(long)"/>
    public static implicit operator Arg(byte value) => (long)value;

    /// <summary>Passes an address, or an integer of 64 bits.</summary>
    public static implicit operator Arg(ulong value) => unchecked((long)value);

    /// <summary>Passes a float or a double, by the parameter's width.</summary>
    public static implicit operator Arg(double value) => new() { Kind = ArgKind.Float, Float = value };
}

public readonly partial record struct Dim
{
    /// <summary>A size in one or two dimensions.</summary>
    public Dim(long x, long y = 1) : this(x, y, 1) { }

    /// <summary>A size in one dimension.</summary>
    public static implicit operator Dim(long x) => new(x);
}
