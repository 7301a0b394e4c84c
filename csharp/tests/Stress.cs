using System.Diagnostics;
using System.Globalization;

namespace GpuPool.Tests;

/// <summary>
/// Raises the signals that .NET relies on while threads are inside Go. Without capi/dotnet.c, the process
/// dies within seconds.
/// </summary>
internal static class Stress
{
    [Test]
    public static async Task SignalsLeaveTheProcessAlive()
    {
        string seconds = Environment.GetEnvironmentVariable("GPUPOOL_STRESS_SECONDS") ?? "3";
        using var rig = new Rig();
        Action[] jobs =
        [
            .. Enumerable.Repeat(() => CallAndFault(rig), 6),
            () => FaultInCallbacks(rig),
            () => StartThread(rig),
            () => StartChild(rig),
            MakeGarbage,
            MakeGarbage,
        ];

        var clock = Stopwatch.StartNew();
        var duration = TimeSpan.FromSeconds(double.Parse(seconds, CultureInfo.InvariantCulture));
        void Repeat(Action job)
        {
            do job();
            while (clock.Elapsed < duration);
        }
        await Task.WhenAll(jobs.Select(job => Task.Factory.StartNew(() => Repeat(job), TaskCreationOptions.LongRunning)));

        Garbage.Collect();
        Assert.Equal(0, rig.LiveBytes);
    }

    private static void Call(Rig rig) => rig.Pool.FreeRaw(rig.Pool.AllocRaw(4096, rig.A), rig.A);

    private static void CallAndFault(Rig rig)
    {
        for (int i = 0; i < 50; i++) Call(rig);
        GpuBuffer<int> forgotten = rig.Pool.Alloc<int>(1, rig.A);
        forgotten.Upload([Environment.CurrentManagedThreadId], rig.A);
        Assert.Equal(Environment.CurrentManagedThreadId, forgotten.Download()[0]);
        Fault();
    }

    private static void FaultInCallbacks(Rig rig)
    {
        var (ran, noticed) = (new TaskCompletionSource(), new TaskCompletionSource());
        rig.B.Enqueue(() => Fault(ran));
        using Fence fence = rig.B.Fence();
        fence.Notify(_ => Fault(noticed));
        Task.WaitAll(ran.Task, noticed.Task);
    }

    private static void StartThread(Rig rig)
    {
        var thread = new Thread(() => Call(rig));
        thread.Start();
        thread.Join();
    }

    // SIGCHLD prefers the thread that started the child, so that one stays in the library.
    private static void StartChild(Rig rig)
    {
        using Process child = Process.Start("true");
        while (!child.HasExited) Call(rig);
    }

    private static void MakeGarbage()
    {
        var recent = new object[100];
        for (int i = 0; i < 2000; i++) recent[i % recent.Length] = new byte[1000];
        GC.Collect();
    }

    private static void Fault(TaskCompletionSource? done = null)
    {
        Assert.Throws<NullReferenceException>(() => Length(null!));
        Assert.Throws<DivideByZeroException>(() => Divide(1, 0));
        done?.SetResult();
    }

    // Not inlined, so that both exceptions come from the hardware.
    [MethodImpl(MethodImplOptions.NoInlining)]
    private static int Length(int[] array) => array.Length;

    [MethodImpl(MethodImplOptions.NoInlining)]
    private static int Divide(int dividend, int divisor) => dividend / divisor;
}
