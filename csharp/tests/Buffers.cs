namespace GpuPool.Tests;

internal static class Buffers
{
    private readonly record struct Particle(float X, float Y, float Z);

    [Test]
    public static void StructsGoUpAndComeDown()
    {
        using var rig = new Rig();
        using GpuBuffer<Particle> particles = rig.Pool.Alloc<Particle>(3, rig.A);
        particles.Fill(new Particle(1, 2, 3), rig.A);
        particles.Upload([new Particle(4, 5, 6)], rig.B, offset: 1);
        Assert.Elements<Particle>([new(1, 2, 3), new(4, 5, 6), new(1, 2, 3)], particles.Download());

        Span<Particle> one = stackalloc Particle[1];
        particles.Download(one, offset: 1);
        Assert.Equal(new(4, 5, 6), one[0]);
    }

    [Test]
    public static void ACopyReinterpretsOnlyWhenToldTo()
    {
        using var rig = new Rig();
        using GpuBuffer<int> bits = rig.Pool.Alloc<int>(1);
        using GpuBuffer<float> floats = rig.Pool.Alloc<float>(1);
        bits.Fill(BitConverter.SingleToInt32Bits(1.5f), rig.A);
        Assert.Throws<GpuInvalidArgumentException>(() => floats.CopyFrom(bits, rig.A), "Int32");
        Assert.Throws<GpuInvalidArgumentException>(() => floats.CopyRange(bits, rig.A, 0, 0, 1), "Int32");

        floats.CopyFrom(bits.As<float>(), rig.A);
        Assert.Elements<float>([1.5f], floats.Download());
    }

    [Test]
    public static void AnUntypedBufferTakesBytesAndThenAType()
    {
        using var rig = new Rig();
        GpuBuffer untyped = rig.Pool.Alloc(2, elementBytes: 2);
        untyped.Upload([1, 0, 0, 1], rig.A);
        Assert.Throws<GpuInvalidArgumentException>(() => untyped.As<int>(), "2 bytes, and Int32 has 4");

        using (GpuBuffer<ushort> typed = untyped.As<ushort>())
        {
            Assert.Elements<ushort>([1, 256], typed.Download());
            Assert.True(typed.Equals(untyped) && rig.Pool.Equals(typed.Info().Pool));
        }
        Assert.Throws<GpuInvalidHandleException>(() => untyped.Info(), "closed");
    }

    [Test]
    public static void SizesMayBeText()
    {
        using var rig = new Rig();
        rig.Pool.SetLimit("64MiB");
        Assert.Equal(64L << 20, rig.Pool.Info().Limit);
        using Arena arena = rig.Pool.Arena("1KiB");
        arena.Resize("2KiB", rig.A);
        Assert.Equal(2048L, arena.Info().CapacityBytes);
        Assert.Throws<GpuInvalidArgumentException>(() => rig.Pool.SetLimit("lots"), "lots");
    }

    [Test]
    public static void ScopesOpenWithALabel()
    {
        using var rig = new Rig();
        using Scope outer = rig.Pool.Scope(rig.A, "attention"), inner = outer.NewScope("softmax");
        using GpuBuffer<int> scores = outer.Alloc<int>(1), sums = inner.Alloc<int>(1);
        Assert.Contains("attention", rig.Pool.Report());
        Assert.Contains("softmax", rig.Pool.Report());
    }

    [Test]
    public static void PartsAreAList()
    {
        using var rig = new Rig();
        using Partitioned<int> whole = rig.Pool.AllocPartitioned<int>(5, [new(0, 2), new(2, 3)]);
        foreach (GpuBuffer<int> part in whole) part.Fill((int)part.Count, rig.A);
        Assert.Elements<int>([2, 2, 3, 3, 3], [.. whole.SelectMany(part => part.Download())]);
    }

    [Test]
    public static void AGuardKnowsItsAddressUntilItEnds()
    {
        using var rig = new Rig();
        using GpuBuffer<float> buffer = rig.Pool.Alloc<float>(4);
        using Fence fence = rig.A.Fence();
        Action<Guard>[] endings = [g => g.Dispose(), g => g.Release(), g => g.ReleaseSynchronized(), g => g.ReleaseAt(fence)];
        foreach (Action<Guard> end in endings)
        {
            using WriteGuard<float> guard = buffer.Write(rig.A);
            Assert.Equal(((Guard)guard).Ptr, guard.Ptr);
            Assert.Throws<GpuInvalidArgumentException>(() => guard.Span.Clear(), "blocking guard on a pinned buffer");
            end(guard);
            Assert.Throws<GpuInvalidHandleException>(() => _ = guard.Ptr);
        }
    }

    [Test]
    public static void OneGuardCoversMoreBuffersThanFitOnTheStack()
    {
        using var rig = new Rig();
        Use[] uses = [.. Enumerable.Range(1, 500).Select(count => new Use(rig.Pool.Alloc<byte>(count), Write: true))];
        var views = new View[uses.Length];
        using Guard guard = rig.A.Guard(uses, views);
        Assert.Elements<int>([.. Enumerable.Range(1, 500)], [.. views.Select(view => (int)view.Bytes)]);
    }

    [Test]
    public static void RawBlocksAndUploadsMakeNoGarbage()
    {
        using var rig = new Rig();
        using GpuBuffer<int> buffer = rig.Pool.Alloc<int>(2);
        long Allocated()
        {
            long before = GC.GetAllocatedBytesForCurrentThread();
            rig.Pool.FreeRaw(rig.Pool.AllocRaw(256, rig.A), rig.A);
            Span<ulong> ptrs = stackalloc ulong[2];
            rig.Pool.AllocRawBatch([256, 512], rig.A, ptrs);
            rig.Pool.FreeRawBatch(ptrs, rig.A);
            buffer.Upload([1, 2], rig.A);
            return GC.GetAllocatedBytesForCurrentThread() - before;
        }
        Allocated();
        Assert.Equal(0, Allocated());
    }

    [Test]
    public static void SizesThatOverflowAreRefused()
    {
        using var rig = new Rig();
        using GpuBuffer<long> buffer = rig.Pool.Alloc<long>(4);
        using Arena arena = rig.Pool.Arena(1024);
        using Scope scope = rig.Pool.Scope(rig.A);
        using GpuTransaction staging = rig.Pool.Stage(rig.A);
        ulong block = rig.Pool.AllocRaw(256);
        long live = rig.LiveBytes;

        Action<long>[] takeBytes =
        [
            n => rig.Pool.AllocRaw(n),
            n => rig.Pool.AllocRawAligned(n, 512),
            n => rig.Pool.AllocRawAligned(256, n),
            n => rig.Pool.AllocRawBatch([256, n], rig.A, new ulong[2]),
            n => rig.Pool.Arena(n),
            n => arena.Resize(n, rig.A),
            n => staging.Alloc(n),
            n => rig.Pool.Alloc(4, elementBytes: n),
        ];
        Action<long>[] takeElements =
        [
            n => rig.Pool.Alloc<long>(n),
            n => scope.Alloc<long>(n),
            n => arena.Alloc<long>(n),
            n => rig.Pool.Wrap<long>(block, n),
            n => rig.Pool.AllocPartitioned<long>(n, [new(0, 1)]),
            n => buffer.Partition([new(1, n)]),
            n => buffer.Partition([new(n, 1)]),
            n => buffer.Upload([1L], rig.A, n),
            n => buffer.Download(new long[1], n),
            n => buffer.FillRange(0L, rig.A, 1, n),
            n => buffer.FillRange(0L, rig.A, n, 1),
            n => buffer.CopyRange(buffer, rig.A, 0, 2, n),
        ];
        foreach (long size in (long[])[-4, long.MinValue, long.MaxValue])
        {
            foreach (Action<long> call in takeBytes.Concat(takeElements))
                Assert.Throws<GpuInvalidArgumentException>(() => call(size));
        }
        // Times eight, this wraps around to one element.
        foreach (Action<long> call in takeElements) Assert.Throws<GpuInvalidArgumentException>(() => call((1L << 61) + 1));

        Assert.Throws<GpuInvalidArgumentException>(() => staging.Alloc<long>(-1));
        Assert.Throws<GpuInvalidArgumentException>(() => rig.Pool.SetLimit(-4));
        Assert.Equal(live, rig.LiveBytes);
    }

    [Test]
    public static unsafe void ASpanOfOver4GiBKeepsItsLength()
    {
        using var rig = new Rig();
        using GpuBuffer<long> buffer = rig.Pool.Alloc<long>(1);
        const int Count = (1 << 29) + 1; // its size in bytes, cut to 32 bits, would fit
        void* untouched = NativeMemory.Alloc(Count, sizeof(long));
        Assert.Throws<GpuInvalidArgumentException>(() => buffer.Upload(new Span<long>(untouched, Count), rig.A), $"{Count}");
        NativeMemory.Free(untouched);
    }

    [Test]
    public static void NullsAndNulsAreRefusedByName()
    {
        using var rig = new Rig();
        using GpuBuffer<int> buffer = rig.Pool.Alloc<int>(1, options: new() { Label = "größe" });
        Assert.Throws<ArgumentNullException>(() => buffer.Read(null!), "stream");
        Assert.Throws<ArgumentNullException>(() => buffer.CopyFrom(null!, rig.A), "source");
        Assert.Throws<ArgumentNullException>(() => rig.A.Enqueue(null!), "fn");
        Assert.Throws<GpuInvalidHandleException>(() => rig.A.Guard(new Use[1], new View[1]));
        Assert.Throws<GpuInvalidArgumentException>(() => _ = new Pool("host\0:1"), "device contains a NUL");

        using Guard reading = buffer.Read(rig.A);
        Assert.Throws<GpuConflictException>(() => buffer.Write(rig.B), "größe");
    }
}
