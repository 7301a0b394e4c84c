namespace GpuPool.Tests;

/// <summary>A pool on the device under test, with two streams.</summary>
internal sealed class Rig : IDisposable
{
    public const long MiB = 1 << 20;

    public static readonly string Device = Environment.GetEnvironmentVariable("GPUPOOL_TEST_DEVICE") ?? "host";
    public static readonly BufferOptions Pinned = new() { Memory = GpuMemory.Pinned };

    public Rig(long limit = 0)
    {
        Pool = new Pool(Device, new() { Limit = limit });
        (A, B) = (Pool.NewStream(), Pool.NewStream());
    }

    public static string ScenarioDirectory { get; set; } = "";
    public static bool OnHost => Device.StartsWith("host", StringComparison.Ordinal);

    public Pool Pool { get; }
    public GpuStream A { get; }
    public GpuStream B { get; }
    public long LiveBytes => Pool.Stats().LiveBytes;

    public static void NeedCuda()
    {
        if (OnHost) throw new SkipException("it needs CUDA");
    }

    public void Dispose() => Pool.Close();
}

/// <summary>Holds up a stream until it is disposed.</summary>
internal sealed class Stall : IDisposable
{
    private readonly TaskCompletionSource _resumed = new();
    private volatile bool _gaveUp;

    public Stall(GpuStream stream) => stream.Enqueue(() => _gaveUp = !_resumed.Task.Wait(Assert.Patience));

    public void Dispose()
    {
        _resumed.TrySetResult();
        Assert.True(!_gaveUp, "the stall was ended in time");
    }
}
