using System.Diagnostics;

namespace GpuPool.Tests;

internal static class Processes
{
    [Test]
    public static void ExitIsQuietWithEverythingLive()
    {
        int runs = Rig.OnHost ? 100 : 16; // starting CUDA takes most of a second
        Parallel.For(0, runs, new() { MaxDegreeOfParallelism = Environment.ProcessorCount }, run =>
            Assert.Equal((0, ""), Child.Run(run % 2 == 0 ? "return" : "exit")));
    }

    [Test]
    public static void AMissingLibrarySaysWhatToDo() => AssertRefused("/no/such/libgpupool.so", "/no/such/libgpupool.so");

    [Test]
    public static void AnotherLibrarySaysWhatToDo() => AssertRefused("libc.so.6", "is not gpupool");

    [Test]
    public static void AnotherVersionSaysWhatToDo()
    {
        AssertVersionRefused(0, "has ABI version 0, but");
        AssertVersionRefused(InstalledVersion(), "is older than this assembly: it lacks gpupool_");
    }

    private static unsafe uint InstalledVersion()
    {
        nint library = NativeLibrary.Load(Environment.GetEnvironmentVariable("GPUPOOL_LIBRARY")!);
        return ((delegate* unmanaged<uint>)NativeLibrary.GetExport(library, "gpupool_abi_version"))();
    }

    private static void AssertVersionRefused(uint version, string problem)
    {
        DirectoryInfo directory = Directory.CreateTempSubdirectory();
        string source = Path.Join(directory.FullName, "other.c"), library = Path.ChangeExtension(source, "so");
        File.WriteAllText(source, $"unsigned gpupool_abi_version(void) {{ return {version}; }}");
        using (Process compiler = Process.Start("cc", ["-shared", "-fPIC", "-o", library, source])) compiler.WaitForExit();
        AssertRefused(library, problem);
        directory.Delete(recursive: true);
    }

    private static void AssertRefused(string library, string problem)
    {
        (int status, string output) = Child.Run("load", library);
        Assert.Contains(problem, output);
        Assert.Contains("make lib", output);
        Assert.Equal(0, status);
    }
}

/// <summary>This program again, in a process of its own.</summary>
internal static class Child
{
    public static (int Status, string Output) Run(string role, string? library = null)
    {
        var start = new ProcessStartInfo(Environment.ProcessPath!, [typeof(Child).Assembly.Location, "--child", role])
        {
            RedirectStandardOutput = true,
            RedirectStandardError = true,
        };
        if (library is not null) start.Environment["GPUPOOL_LIBRARY"] = library;
        using Process child = Process.Start(start)!;
        string output = child.StandardError.ReadToEnd() + child.StandardOutput.ReadToEnd();
        child.WaitForExit();
        return (child.ExitCode, output);
    }

    public static void Play(string role)
    {
        if (role == "load")
        {
            Console.WriteLine(Assert.Throws<DllNotFoundException>(() => _ = new Pool()).Message);
            Garbage.Collect(); // the pool that failed to open must not call the library either
            return;
        }
        LeaveEverythingLive();
        if (role == "exit") Environment.Exit(0);
    }

    private static void LeaveEverythingLive()
    {
        var rig = new Rig();
        rig.Pool.Stage(rig.B).Put<int>([1, 2, 3]);
        for (int i = 0; i < 100; i++)
        {
            GpuBuffer<int> buffer = rig.Pool.Alloc<int>(1 << 16, rig.A);
            buffer.Fill(i, rig.A);
            buffer.Read(rig.B);
            rig.A.Enqueue(() => Thread.SpinWait(10_000));
            rig.A.Fence().Notify(_ => GC.KeepAlive(rig));
        }
        GC.Collect(); // so that finalizers are at work too
    }
}
