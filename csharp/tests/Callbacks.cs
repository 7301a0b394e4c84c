namespace GpuPool.Tests;

internal static class Callbacks
{
    [Test]
    public static async Task AFenceCanBeAwaitedAndTheWaitCancelled()
    {
        using var rig = new Rig();
        Task passed;
        using (new Stall(rig.A))
        {
            using Fence fence = rig.A.Fence();
            using var cancellation = new CancellationTokenSource();
            Task cancelled = fence.WaitAsync(cancellation.Token);
            passed = fence.WaitAsync();
            cancellation.Cancel();
            Assert.Throws<OperationCanceledException>(cancelled.GetAwaiter().GetResult);
            Assert.Throws<GpuTimeoutException>(() => fence.Wait(TimeSpan.Zero));
            Assert.True(!passed.IsCompleted);
        }
        await passed;
        Assert.True(Thread.CurrentThread.IsThreadPoolThread || Environment.CurrentManagedThreadId == 1);

        using Fence next = rig.A.Fence();
        next.Wait(TimeSpan.MaxValue);
        Assert.True(next.WaitAsync().IsCompletedSuccessfully);
    }

    [Test]
    public static void AQueuedCallbackSurvivesCollectionAndIsThenLetGo()
    {
        using var rig = new Rig();
        int calls = 0;
        WeakReference callback;
        using (new Stall(rig.A))
        {
            callback = DropCallback(rig.A.Enqueue, () => calls++);
            Assert.True(!Garbage.IsGone(callback));
        }
        rig.A.Synchronize();
        Assert.Equal(1, calls);
        Assert.Eventually(() => Garbage.IsGone(callback));
    }

    [Test]
    public static void ACallThatFailsLetsGoOfItsCallback()
    {
        using var rig = new Rig();
        rig.A.Close();
        WeakReference callback = DropCallback(fn => Assert.Throws<GpuInvalidHandleException>(() => rig.A.Enqueue(fn)), () => { });
        Assert.True(Garbage.IsGone(callback));
    }

    [Test]
    public static void APressureHandlerStaysUntilItIsDisposed()
    {
        using var rig = new Rig(limit: 64 * Rig.MiB);
        int kept = 0, disposed = 0;
        Garbage.Drop(() => rig.Pool.OnPressure(_ => kept++));
        WeakReference gone = DropCallback(fn => rig.Pool.OnPressure(_ => fn()).Dispose(), () => disposed++);
        Assert.True(Garbage.IsGone(gone));

        rig.Pool.AllocRaw(48 * Rig.MiB);
        Assert.Throws<GpuOutOfMemoryException>(() => rig.Pool.AllocRaw(48 * Rig.MiB));
        Assert.True(kept > 0 && disposed == 0);
    }

    [Test]
    public static void AnExceptionInACallbackIsReportedAndGoesNoFurther()
    {
        using var rig = new Rig();
        List<Exception> reported = [];
        Gpu.CallbackFailed += reported.Add;
        int[]? none = null;
        rig.A.Enqueue(() => none![0]++);
        rig.A.Enqueue(() => rig.Pool.Stats());
        rig.A.Synchronize();
        Gpu.CallbackFailed -= reported.Add;

        Assert.True(reported is [NullReferenceException, GpuUnsupportedException]);
        Assert.Contains("inside a host function", reported[1].Message);
    }

    [Test]
    public static void AHostFunctionMayDisposeAndCollect()
    {
        using var rig = new Rig();
        GpuBuffer<int> buffer = rig.Pool.Alloc<int>(64);
        Garbage.Drop(() => rig.Pool.Alloc<int>(64));
        rig.A.Enqueue(() =>
        {
            buffer.Dispose();
            Garbage.Collect();
        });
        rig.A.Synchronize();
        Assert.Equal(0, rig.LiveBytes);
    }

    private static WeakReference DropCallback(Action<HostFunc> give, Action body) => Garbage.Drop(() =>
    {
        var callback = new HostFunc(body);
        give(callback);
        return callback;
    });
}
