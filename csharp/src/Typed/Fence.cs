namespace GpuPool;

public partial class Fence
{
    /// <summary>Blocks until the stream has passed the fence.</summary>
    public void Wait() => Wait(Timeout.InfiniteTimeSpan);

    /// <summary>Completes once the stream has passed the fence. It holds up neither a thread nor the stream.</summary>
    /// <remarks>Cancelling ends the wait, not the work. The fence may be disposed meanwhile.</remarks>
    public Task WaitAsync(CancellationToken cancellationToken = default)
    {
        if (Done) return Task.CompletedTask;

        // Continuations must not run on the pool's thread, where they would hold up other notices.
        var passed = new TaskCompletionSource(TaskCreationOptions.RunContinuationsAsynchronously);
        Notify(error =>
        {
            if (error is null) passed.SetResult();
            else passed.SetException(error);
            GC.KeepAlive(this);
        });
        return passed.Task.WaitAsync(cancellationToken);
    }

    /// <summary>Lets <c>await fence</c> stand for <c>await fence.WaitAsync()</c>.</summary>
    public TaskAwaiter GetAwaiter() => WaitAsync().GetAwaiter();
}
