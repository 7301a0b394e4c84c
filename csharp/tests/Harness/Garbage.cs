namespace GpuPool.Tests;

internal static class Garbage
{
    /// <summary>Makes an object in a frame of its own, so that nothing on the stack keeps it alive.</summary>
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static WeakReference Drop(Func<object> make) => new(make());

    /// <summary>Keeps only the result of a frame that has ended.</summary>
    [MethodImpl(MethodImplOptions.NoInlining)]
    public static T Keep<T>(Func<T> make) => make();

    public static void Collect()
    {
        GC.Collect();
        GC.WaitForPendingFinalizers();
    }

    public static bool IsGone(WeakReference dropped)
    {
        Collect();
        return !dropped.IsAlive;
    }
}
