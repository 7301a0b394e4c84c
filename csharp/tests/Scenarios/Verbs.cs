using Words = GpuPool.GpuBuffer<uint>;

namespace GpuPool.Tests;

internal sealed partial class Player
{
    // A pattern with `var` takes what may be "-".
    private object[] Perform(string verb, object?[] arguments) => (verb, arguments) switch
    {
        ("open", [var device, long limit, long staging, long pinned]) =>
            [new Pool((string?)device ?? Rig.Device, new() { Limit = limit, StagingLimit = staging, PinnedLimit = pinned })],
        ("default", []) => [Pool.Default(Rig.Device)],
        ("retire", [var device]) => Do(() => Gpu.CloseDefaultPool((string?)device ?? Pool.Default(Rig.Device).Info().Device)),
        ("close", [GpuObject any]) => Do(() => Close(any)),
        ("discard", [GpuObject any]) => Do(() => Gpu.Discard(any)),
        ("info", [GpuObject any]) => Info(any),
        ("stats", [Pool p]) => Figures(p.Stats()),
        ("stats", [GpuStream s]) when s.Stats() is var own => [own.LiveBytes, own.PeakLiveBytes],
        ("available", [Pool p]) => [p.Available()],
        ("report", [Pool p, var text]) => [p.Report().Contains($"{text}")],
        ("record", [Pool p]) => Do(() => p.StartRecording(_recording)),
        ("recorded", [Pool p]) => [.. Do(p.StopRecording), File.ReadAllLines(_recording).Length],
        ("size", [var text]) => [Gpu.ParseSize($"{text}")],
        ("limit", [Pool p, long bytes]) => Do(() => p.SetLimit(bytes)),
        ("trim", [Pool p]) => Do(p.Trim),
        ("reset", [Pool p]) => Do(p.ResetPeaks),
        ("pressure", [Pool p, Words x]) => [p.OnPressure(_ => Relieve(x))],

        ("stream", [Pool p]) => [p.NewStream()],
        ("stream", [Pool p, long handle, long lasting]) => [p.WrapStream((nint)handle, lasting != 0)],
        ("sync", [GpuStream s]) => Do(s.Synchronize),
        ("sync", [Words x]) => Do(x.Synchronize),
        ("fence", [GpuStream s]) => [s.Fence()],
        ("wait", [GpuStream s, Fence f]) => Do(() => s.Wait(f)),
        ("wait", [Fence f, long ms]) => Do(() => f.Wait(TimeSpan.FromMilliseconds(ms))),
        ("notify", [Fence f]) => Do(() => f.Notify(CountCallback)),
        ("stall", [GpuStream s]) => Do(() => _stall = new Stall(s)),
        ("resume", []) => Do(_stall!.Dispose),
        ("callbacks", [long count]) => Do(() => ExpectCallbacks(count)),

        ("raw", [Pool p, var s, long bytes]) => [p.AllocRaw(bytes, (GpuStream?)s)],
        ("raw", [Pool p, var s, .. var sizes]) => AllocBatch(p, (GpuStream?)s, [.. sizes.Cast<long>()]),
        ("aligned", [Pool p, var s, long bytes, long align]) => [p.AllocRawAligned(bytes, align, (GpuStream?)s)],
        ("use", [Pool p, GpuStream s, long ptr]) => Do(() => p.RecordUse((ulong)ptr, s)),
        ("free", [Pool p, var s, long ptr]) => Do(() => p.FreeRaw((ulong)ptr, (GpuStream?)s)),
        ("free", [Pool p, var s, .. var ptrs]) =>
            Do(() => p.FreeRawBatch([.. ptrs.Select(ptr => (ulong)(long)ptr!)], (GpuStream?)s)),
        ("free", [Arena r, long id]) => Do(() => r.Free(id)),

        ("framework", [Pool p, var name]) => [p.NewFramework($"{name}")],
        ("raw", [Framework f, long bytes]) => [f.AllocStreamless(bytes)],
        ("raw", [Framework f, long bytes, long handle, long lasting]) => [f.Alloc(bytes, (nint)handle, lasting != 0)],
        ("use", [Framework f, long ptr, Framework user, long handle, long lasting]) =>
            Do(() => f.RecordUse((ulong)ptr, user, (nint)handle, lasting != 0)),
        ("free", [Framework f, long ptr]) => Do(() => f.Free((ulong)ptr)),
        ("pin", [Framework f, long bytes]) => [f.AllocPinned(bytes)],
        ("unpin", [Framework f]) => Do(f.TrimPinned),
        ("later", [Framework f, long ptr]) => Do(() => f.FreeLater((ulong)ptr)),
        ("cap", [Framework f, long bytes]) => Do(() => f.SetLimit(bytes)),
        ("capture", [Framework f]) => Do(f.BeginCapture),
        ("captured", [Framework f]) => Do(f.EndCapture),

        ("alloc", [Pool p, long count, var s, string memory]) => [p.Alloc<uint>(count, (GpuStream?)s, In(memory))],
        ("alloc", [Scope scope, long count, string memory]) => [scope.Alloc<uint>(count, In(memory))],
        ("alloc", [Arena r, long count, string access]) => [r.Alloc<uint>(count, ParseEnum<Access>(access))],
        ("wrap", [Pool p, long ptr, long count, var s]) =>
            [p.Wrap<uint>((ulong)ptr, count, (GpuStream?)s, release: CountCallback)],
        ("upload", [Words x, GpuStream s, long offset, .. var values]) => Do(() => x.Upload(Values(values), s, offset)),
        ("download", [Words x, long offset, long count]) => Download(x, offset, count),
        ("fill", [Words x, GpuStream s, long value]) => Do(() => x.Fill((uint)value, s)),
        ("fill", [Words x, GpuStream s, long value, long offset, long count]) =>
            Do(() => x.FillRange((uint)value, s, offset, count)),
        ("copy", [Words x, GpuStream s, Words source]) => Do(() => x.CopyFrom(source, s)),
        ("copy", [Words x, GpuStream s, Words source, long offset, long sourceOffset, long count]) =>
            Do(() => x.CopyRange(source, s, offset, sourceOffset, count)),

        ("read", [Words x, GpuStream s]) when _typedGuards => [x.Read(s)],
        ("read", [Words x, null]) when _typedGuards => [x.ReadBlocking()],
        ("write", [Words x, GpuStream s]) when _typedGuards => [x.Write(s)],
        ("write", [Words x, null]) when _typedGuards => [x.WriteBlocking()],
        ("read", [GpuBuffer x, var s]) => [s is null ? x.ReadBlocking() : x.Read((GpuStream)s)],
        ("write", [GpuBuffer x, var s]) => [s is null ? x.WriteBlocking() : x.Write((GpuStream)s)],
        ("read", [Partitioned x, var s]) => [s is null ? x.ReadBlocking() : x.Read((GpuStream)s)],
        ("write", [Partitioned x, var s]) => [s is null ? x.WriteBlocking() : x.Write((GpuStream)s)],
        ("consume", [Words x, var s]) => [s is null ? x.IntoReadBlocking() : x.IntoRead((GpuStream)s)],
        ("guard", [GpuStream s, .. var uses]) => GuardSeveral(s, uses),
        ("export", [Guard g, long consumer]) => [g.Export((nint)consumer)],
        ("export", [Guard g, null]) => [g.ExportToHost()],
        ("release", [Guard g, Fence f]) => Do(() => g.ReleaseAt(f)),
        ("release", [Guard g, null]) => Do(g.ReleaseSynchronized),
        ("peek", [ReadGuard<uint> g, long count]) => [.. g.Span[..(int)count].ToArray()],
        ("peek", [Guard g, long count]) => [.. HostSpan(g)[..(int)count].ToArray()],
        ("poke", [Guard g, .. var values]) => Do(() => Values(values).CopyTo(HostSpan(g))),

        ("split", [Words x, .. var ranges]) => [.. x.Partition(Ranges(ranges))],
        ("split", [Pool p, long count, var s, string memory, .. var ranges]) =>
            [p.AllocPartitioned<uint>(count, Ranges(ranges), (GpuStream?)s, In(memory))],
        ("get", [Partitioned<uint> whole, long index]) => [whole[checked((int)index)]],
        ("get", [Arena r, long id]) => [r.Get(id).As<uint>()],
        ("shares", [Words x, Words other]) => [x.SharesAllocation(other)],

        ("scope", [Pool p, GpuStream s]) => [p.Scope(s)],
        ("scope", [Scope outer]) => [outer.NewScope()],
        ("label", [Scope scope, string label]) => Do(() => scope.SetLabel(label)),
        ("arena", [Pool p, long bytes, string memory]) => [p.Arena(bytes, new() { Memory = ParseEnum<GpuMemory>(memory) })],
        ("defrag", [Arena r, GpuStream s]) => Do(() => r.Defrag(s)),
        ("resize", [Arena r, GpuStream s, long bytes]) => Do(() => r.Resize(bytes, s)),

        ("stage", [Pool p, GpuStream s, long mapped]) => [p.Stage(s, new() { Mapped = mapped != 0 })],
        ("put", [GpuTransaction t, long align, .. var values]) => [t.Put<uint>(Values(values), align)],
        ("claim", [GpuTransaction t, long align, .. var values]) => [Claim(t, align, Values(values))],
        ("flush", [GpuTransaction t]) => Do(t.Flush),

        ("module", [Pool p, string file]) => [p.LoadModule(File.ReadAllBytes(Path.Join(Rig.ScenarioDirectory, file)))],
        ("kernel", [GpuModule m, string name]) => [m.Kernel(name)],
        ("launch", [Kernel k, GpuStream s, long grid, long block, .. var args]) =>
            Do(() => k.Launch(s, grid, block, [.. args.Chunk(2).Select(KernelArgument)])),

        ("check", [long left, string relation, long right]) =>
            Do(() => Assert.True(Holds(left, relation, right), $"{left} {relation} {right}")),
        _ => throw new FormatException($"no form of {verb} takes these arguments"),
    };

    private static object[] Do(Action action)
    {
        action();
        return [];
    }

    // Dispose would hide a failure.
    private static void Close(GpuObject any)
    {
        Action close = any switch
        {
            Pool p => p.Close,
            GpuStream s => s.Close,
            Fence f => f.Close,
            GpuBuffer x => x.Close,
            Guard g => g.Release,
            Export e => e.Close,
            Partitioned whole => whole.Close,
            Arena r => r.Close,
            Framework f => f.Close,
            Scope scope => scope.End,
            GpuTransaction t => t.End,
            GpuModule m => m.Close,
            Kernel k => k.Close,
            _ => ((Subscription)any).Close,
        };
        close();
    }

    private static object[] Info(GpuObject any) => any switch
    {
        Pool p when p.Info() is var info => [info.Limit, info.PageBytes],
        Words x when x.Info() is var info => [info.Count, info.Offset, info.Memory == GpuMemory.Pinned, info.Id],
        Arena r when r.Info() is var info => [info.CapacityBytes, info.UsedBytes, info.LargestFreeBytes, info.Buffers],
        Guard<uint> g => [g.Ptr, g.Bytes],
        Guard g => [g.Ptr, g.Bytes],
        Partitioned whole => [whole.Count],
        Fence f => [f.Done],
        _ => [(long)((GpuStream)any).Handle],
    };

    private static object[] Figures(Stats s) => [s.LiveBytes, s.PeakLiveBytes, s.ReservedBytes, s.PinnedLiveBytes];

    private void CountCallback(GpuException? error)
    {
        if (error is not null) throw error;
        Interlocked.Increment(ref _callbacks);
    }

    private void Relieve(Words buffer)
    {
        buffer.Close();
        CountCallback(null);
    }

    private void ExpectCallbacks(long count)
    {
        Assert.Eventually(() => Volatile.Read(ref _callbacks) >= count);
        Assert.Equal(count, _callbacks);
    }

    private static object[] AllocBatch(Pool pool, GpuStream? stream, long[] sizes)
    {
        var ptrs = new ulong[sizes.Length];
        pool.AllocRawBatch(sizes, stream, ptrs);
        return [.. ptrs];
    }

    private static object[] Download(Words buffer, long offset, long count)
    {
        var values = new uint[count];
        buffer.Download(values, offset);
        return [.. values];
    }

    private static object[] GuardSeveral(GpuStream stream, object?[] words)
    {
        Use[] uses = [.. words.Chunk(2).Select(use => new Use((Words?)use[1], use[0] is "write"))];
        var views = new View[uses.Length];
        Guard guard = stream.Guard(uses, views);
        return [guard, .. views.Select(view => view.Ptr)];
    }

    private static unsafe Span<uint> HostSpan(Guard guard) =>
        guard is WriteGuard<uint> typed ? typed.Span : new((void*)guard.HostPtr, (int)guard.Bytes / sizeof(uint));

    private static ulong Claim(GpuTransaction transaction, long align, uint[] values)
    {
        Staged<uint> staged = transaction.Alloc<uint>(values.Length, align);
        values.CopyTo(staged.Host);
        return staged.Device;
    }

    private static Arg KernelArgument(object?[] words) => words switch
    {
        ["read", Words x] => Arg.Read(x),
        ["write", Words x] => Arg.Write(x),
        ["int", long value] => value,
        ["float", long value] => (float)value,
        _ => throw new FormatException($"{words[0]} {words[^1]} is no kernel argument"),
    };

    private static bool Holds(long left, string relation, long right) => relation switch
    {
        "==" => left == right,
        "!=" => left != right,
        "<=" => left <= right,
        "%" => left % right == 0,
        _ => throw new FormatException($"{relation} is no operator"),
    };

    private static BufferOptions In(string memory) => new() { Memory = ParseEnum<GpuMemory>(memory) };

    private static uint[] Values(object?[] words) => [.. words.Select(word => checked((uint)(long)word!))];

    private static GpuRange[] Ranges(object?[] words) => [.. words.Cast<long>().Chunk(2).Select(r => new GpuRange(r[0], r[1]))];
}
