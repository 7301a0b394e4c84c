using System.Diagnostics.CodeAnalysis;

namespace GpuPool;

/// <summary>An object that lives in the library. Two are equal when they stand for the same one.</summary>
/// <remarks>
/// Objects may be disposed in any order, more than once, and on any thread. One that is never disposed
/// is closed some time after the garbage collector finds it.
/// </remarks>
[SuppressMessage("Usage", "CA1816", Justification = "Dispose is one of several ways to end; all go through MarkEnded.")]
public class GpuObject : IDisposable, IEquatable<GpuObject>
{
    // Parents are held so that they are not finalized first.
    private readonly object? _parent;
    private readonly object? _otherParent;
    private readonly bool _isView;

    internal GpuObject(ulong handle, bool owned, object? parent = null, object? otherParent = null)
    {
        NativeHandle = handle;
        _parent = parent;
        _otherParent = otherParent;
        if (!owned) GC.SuppressFinalize(this);
    }

    /// <summary>Makes a typed view of an object. The original stays the owner.</summary>
    private protected GpuObject(GpuObject original) : this(original.NativeHandle, owned: false, original) => _isView = true;

    /// <summary>Queues the close, since a finalizer must neither wait nor call the driver.</summary>
    ~GpuObject()
    {
        // The handle is zero if a constructor threw, as it does when there is no library to call.
        if (NativeHandle != 0) Native.gpupool_discard(NativeHandle);
    }

    /// <summary>The handle as the C API takes it. Keep this object alive while C uses it.</summary>
    public ulong NativeHandle { get; }

    /// <summary>Whether the handle was ended through this object. It can end in other ways too.</summary>
    private protected bool HasEnded { get; private set; }

    /// <summary>Ends the object as its Close, Release or End does, but never throws.</summary>
    /// <remarks>A device fault is not lost: every later call on the pool reports it.</remarks>
    public void Dispose()
    {
        if (HasEnded) return;
        if (Destroy() != Code.Ok) Native.gpupool_discard(NativeHandle);
        MarkEnded();
    }

    /// <inheritdoc/>
    public bool Equals(GpuObject? other) => NativeHandle == other?.NativeHandle;

    /// <inheritdoc/>
    public override bool Equals(object? obj) => Equals(obj as GpuObject);

    /// <inheritdoc/>
    public override int GetHashCode() => NativeHandle.GetHashCode();

    internal void MarkEnded()
    {
        HasEnded = true;
        if (_isView) ((GpuObject)_parent!).MarkEnded();
        else GC.SuppressFinalize(this);
    }

    private protected virtual Code Destroy() => Code.Ok;
}
