namespace GpuPool.Tests;

internal static class Lifetimes
{
    [Test]
    public static void ForgottenObjectsAreClosed()
    {
        using var rig = new Rig();
        using GpuBuffer<int> kept = rig.Pool.Alloc<int>(64);
        Garbage.Drop(() => rig.Pool.Alloc<int>(64));
        Garbage.Drop(() => rig.Pool.Arena(1024).Alloc<int>(4));
        Garbage.Drop(() => rig.Pool.Alloc<int>(8).Partition([new(0, 4), new(4, 4)]));
        Garbage.Drop(() => kept.Write(rig.A));
        Garbage.Drop(kept.Info().Pool.NewStream);
        Garbage.Collect();

        Assert.Equal(256, rig.LiveBytes);
        kept.Write(rig.B).Release();
    }

    [Test]
    public static void APartKeepsItsPoolAlive()
    {
        GpuBuffer<int> part = Garbage.Keep(() =>
        {
            var pool = new Pool(Rig.Device);
            GpuBuffer<int> whole = pool.Alloc<int>(4);
            whole.Fill(7, pool.NewStream());
            return whole.Partition([new(1, 2)])[0];
        });
        Garbage.Collect();
        using Pool pool = part.Info().Pool;
        Assert.Equal(16, pool.Stats().LiveBytes);
        Assert.Elements<int>([7, 7], part.Download());
    }

    [Test]
    public static void ThePoolThatABufferNamesStaysOpen()
    {
        GpuBuffer<int> sibling = Garbage.Keep(() => new Pool(Rig.Device).Alloc<int>(4).Info().Pool.Alloc<int>(2));
        Garbage.Collect();
        using Pool pool = sibling.Info().Pool;
        Assert.Equal(2, sibling.Download().Length);
    }

    [Test]
    public static void ACallKeepsItsObjectsAlive()
    {
        using var rig = new Rig(limit: 64 * Rig.MiB);
        WeakReference? stream = null;
        bool aliveInCall = false;
        using GpuBuffer<byte> hog = rig.Pool.Alloc<byte>(48 * Rig.MiB);
        using Subscription handler = rig.Pool.OnPressure(_ =>
        {
            aliveInCall = !Garbage.IsGone(stream!);
            hog.Dispose();
        });

        rig.Pool.AllocRaw(48 * Rig.MiB, Garbage.Keep(() => (GpuStream)(stream = new(rig.Pool.NewStream())).Target!));
        Assert.True(aliveInCall);
    }

    [Test]
    public static void GarbageIsCollectedBeforeMemoryRunsOut()
    {
        using var rig = new Rig(limit: 64 * Rig.MiB);
        for (int i = 0; i < 10; i++) Garbage.Drop(() => rig.Pool.Alloc<byte>(48 * Rig.MiB, rig.A));

        using GpuBuffer<byte> kept = rig.Pool.Alloc<byte>(48 * Rig.MiB, rig.A);
        Assert.Throws<GpuOutOfMemoryException>(() => rig.Pool.Alloc<byte>(48 * Rig.MiB, rig.A), "limit");
    }

    [Test]
    public static void GarbageIsNotCollectedForARequestThatCanNeverFit()
    {
        using var rig = new Rig(limit: 64 * Rig.MiB);
        Garbage.Collect(); // so that no collection is about to come by itself
        int collections = GC.CollectionCount(GC.MaxGeneration);
        Assert.Throws<GpuOutOfMemoryException>(() => rig.Pool.Alloc<byte>(65 * Rig.MiB, rig.A), "limit");
        Assert.Equal(collections, GC.CollectionCount(GC.MaxGeneration));
    }

    [Test]
    public static void UsingEndsAScopeOnAnErrorPath()
    {
        using var rig = new Rig();
        GpuBuffer<int>? temporary = null;
        Assert.Throws<GpuInvalidArgumentException>(() =>
        {
            using Scope scope = rig.Pool.Scope(rig.A);
            temporary = scope.Alloc<int>(64);
            scope.Alloc<int>(-1);
        });
        Assert.Equal(0, rig.LiveBytes);
        Assert.Throws<GpuInvalidHandleException>(() => temporary!.Info());
    }

    [Test]
    public static void APoolClosesWhileFinalizersFreeItsBuffers()
    {
        for (int round = 0; round < 20; round++)
        {
            using var rig = new Rig();
            using GpuBuffer<int> kept = rig.Pool.Alloc<int>(1);
            for (int i = 0; i < 500; i++) Garbage.Drop(() => rig.Pool.Alloc<int>(64, rig.A).Read(rig.B));
            GC.Collect();
            rig.Pool.Close();
            GC.WaitForPendingFinalizers();
            Assert.Throws<GpuInvalidHandleException>(() => kept.Info());
        }
    }

    [Test]
    public static async Task ThreadsShareAPoolAndKeepTheirOwnErrors()
    {
        using var rig = new Rig();
        void Work(int id)
        {
            using GpuStream stream = rig.Pool.NewStream();
            for (int i = 0; i < 200; i++)
            {
                using GpuBuffer<int> buffer = rig.Pool.Alloc<int>(2, stream);
                buffer.Upload([id, i], i % 2 == 0 ? stream : rig.A);
                Assert.Throws<GpuInvalidArgumentException>(() => rig.Pool.AllocRaw(-id), $"{-id}");
                Assert.Elements<int>([id, i], buffer.Download());
            }
        }
        await Task.WhenAll(Enumerable.Range(1001, 8)
            .Select(id => Task.Factory.StartNew(() => Work(id), TaskCreationOptions.LongRunning)));
        Assert.Equal(0, rig.LiveBytes);
    }
}
