using System.Diagnostics;

namespace GpuPool.Bench;

/// <summary>The work that is timed. Each subclass does it through one API, on two streams.</summary>
internal abstract class Workloads
{
    protected const int SmallBytes = 256, BlockBytes = 4 << 10, LargeBytes = 512 << 20, Guarded = 8, Batch = 16;
    private const int Repeats = 9, LiveBlocks = 1000;

    /// <summary>Names the subject. A peer is named for the driver calls that do the work.</summary>
    protected abstract string Subject(string driverCalls);

    protected abstract void Alloc(ReadOnlySpan<long> sizes, Span<ulong> ptrs);
    protected abstract void Free(ReadOnlySpan<ulong> ptrs);
    protected abstract void HandOver(int stream);
    protected abstract void GuardSeveral();
    protected abstract void LiveOnce();
    protected abstract void Upload(ReadOnlySpan<byte> data);
    protected abstract void Synchronize();

    public void Run()
    {
        Churn("A5 churn", 1);
        Churn($"A5 churn in batches of {Batch}", Batch);

        int turn = 0;
        Report("G2 hand a buffer over", "events by hand", "ns", Measure(500, () => HandOver(++turn % 2)));
        Report($"G1 guard {Guarded} buffers, last written here", "events by hand", "ns", Measure(500, GuardSeveral));
        Report("buffer's life, 4 KiB", "cuMemAllocAsync", "ns", Measure(500, LiveOnce));

        var data = new byte[LargeBytes];
        Array.Fill<byte>(data, 1);
        Report("T4 upload 256 B", "cuMemcpyHtoDAsync", "ns", Measure(200, () => Upload(data.AsSpan(0, SmallBytes))));
        Report("T3 upload 512 MiB", "cuMemcpyHtoDAsync", "GB/s", Measure(1, () =>
        {
            Upload(data);
            Synchronize();
        }).Select(ns => LargeBytes / ns));
    }

    /// <summary>Frees random live blocks and allocates others, of sizes log-uniform from 256 B to 4 MiB.</summary>
    private void Churn(string row, int batch)
    {
        const int Blocks = 1 << 17;
        var random = new Random(1);
        long[] sizes = [.. Enumerable.Range(0, Blocks).Select(_ => (long)(256 * Math.Pow(1 << 14, random.NextDouble())))];
        var victims = new int[Blocks];
        for (int i = 0; i < Blocks; i++)
        {
            do victims[i] = random.Next(LiveBlocks);
            while (victims.AsSpan(i - i % batch, i % batch).Contains(victims[i]));
        }

        ulong[] live = new ulong[LiveBlocks], ptrs = new ulong[batch];
        Alloc(sizes.AsSpan(0, LiveBlocks), live);
        int next = 0;
        void Step()
        {
            for (int i = 0; i < batch; i++) ptrs[i] = live[victims[next + i]];
            Free(ptrs);
            Alloc(sizes.AsSpan(next, batch), ptrs);
            for (int i = 0; i < batch; i++) live[victims[next + i]] = ptrs[i];
            next = (next + batch) % Blocks;
        }
        Report(row, "cuMemAllocAsync", "ns", Measure(32_000 / batch, Step).Select(ns => ns / batch));
        Free(live);
    }

    /// <summary>Returns the nanoseconds per step of each repeat, after one to warm up.</summary>
    private double[] Measure(int steps, Action step)
    {
        var times = new double[Repeats + 1];
        foreach (ref double time in times.AsSpan())
        {
            long start = Stopwatch.GetTimestamp();
            for (int i = 0; i < steps; i++) step();
            time = Stopwatch.GetElapsedTime(start).TotalNanoseconds / steps;
            Synchronize();
        }
        return times[1..];
    }

    private void Report(string row, string driverCalls, string unit, IEnumerable<double> values)
    {
        double[] sorted = [.. values.Order()];
        string names = $"""
            "row": "{row}", "interface": "C#", "subject": "{Subject(driverCalls)}", "unit": "{unit}"
            """;
        Console.WriteLine($$"""{{{names}}, "median": {{sorted[Repeats / 2]:F2}}, "min": {{sorted[0]:F2}}, "max": {{sorted[^1]:F2}}}""");
    }
}
