using System.Diagnostics;

namespace GpuPool;

/// <summary>Turns what a call returns into an exception, on the thread that made the call.</summary>
[StackTraceHidden]
internal static class Status
{
    internal static void Check(Code code)
    {
        if (code != Code.Ok) Throw(code);
    }

    /// <summary>Is <see cref="Check"/>, but answers a lack of memory by collecting garbage, unless that is hopeless.</summary>
    internal static bool ShouldRetry(Code code)
    {
        if (code == Code.Ok) return false;
        CollectOrThrow(code);
        return true;
    }

    internal static GpuException? ToException(Code code) => code == Code.Ok ? null : LastError(code);

    private static void CollectOrThrow(Code code)
    {
        if (code != Code.OutOfMemory || Native.gpupool_last_error_is_hopeless()) Throw(code);
        GC.Collect();
        GC.WaitForPendingFinalizers();
    }

    private static void Throw(Code code) => throw LastError(code);

    private static unsafe GpuException LastError(Code code) =>
        GpuException.For(code, Marshalling.ReadString(Native.gpupool_last_error()));
}
