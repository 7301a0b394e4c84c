namespace GpuPool;

/// <summary>Holds each delegate from the call that takes it until the library lets go of it.</summary>
internal static partial class Callbacks
{
    internal static nint Retain(Delegate? callback) => callback is null ? 0 : GCHandle.ToIntPtr(GCHandle.Alloc(callback));

    [UnmanagedCallersOnly]
    internal static void Release(nint userData)
    {
        if (userData != 0) GCHandle.FromIntPtr(userData).Free();
    }

    private static T Target<T>(nint userData) where T : Delegate => (T)GCHandle.FromIntPtr(userData).Target!;
}
