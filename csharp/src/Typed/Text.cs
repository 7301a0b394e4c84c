namespace GpuPool;

public partial class Pool
{
    /// <summary>As <see cref="SetLimit(long)"/>, with a size such as "8GiB".</summary>
    public void SetLimit(string size) => SetLimit(Gpu.ParseSize(size));

    /// <summary>As <see cref="Arena(long, ArenaOptions)"/>, with a size such as "64MiB".</summary>
    public Arena Arena(string size, ArenaOptions options = default) => Arena(Gpu.ParseSize(size), options);

    /// <summary>Opens a scope whose temporaries have this label in errors and reports.</summary>
    public Scope Scope(GpuStream stream, string label) => Scope(stream).WithLabel(label);
}

public partial class Arena
{
    /// <summary>As <see cref="Resize(long, GpuStream)"/>, with a size such as "64MiB".</summary>
    public void Resize(string size, GpuStream stream) => Resize(Gpu.ParseSize(size), stream);
}

public partial class Scope
{
    /// <summary>Opens an inner scope whose temporaries have this label in errors and reports.</summary>
    public Scope NewScope(string label) => NewScope().WithLabel(label);

    internal Scope WithLabel(string label)
    {
        try
        {
            SetLabel(label);
            return this;
        }
        catch
        {
            Dispose();
            throw;
        }
    }
}
