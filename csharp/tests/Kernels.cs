namespace GpuPool.Tests;

internal static class Kernels
{
    [Test]
    public static async Task GuardsAloneOrderAnUploadAndAKernel()
    {
        Rig.NeedCuda();
        using var rig = new Rig();
        using GpuModule module = rig.Pool.LoadModule(File.ReadAllText(Path.Join(Rig.ScenarioDirectory, "kernels.ptx")));
        using Kernel scale = module.Kernel("scale");

        const int Count = 1 << 16;
        using GpuBuffer<int> x = rig.Pool.Alloc<int>(Count, rig.A), y = rig.Pool.Alloc<int>(Count, rig.B);
        void Launch() => scale.Launch(rig.B, Count / 256, 256, Arg.Read(x), Arg.Write(y), 3f, Count);

        // CUDA may wait for every stream while it sets up a first copy or launch, so do each before the stall.
        x.Upload(new int[Count], rig.A);
        Launch();
        rig.B.Synchronize();

        using (new Stall(rig.A))
        {
            x.Upload([.. Enumerable.Range(0, Count)], rig.A);
            Launch();
        }
        await rig.B.Fence();
        Assert.Elements<int>([.. Enumerable.Range(0, Count).Select(i => 3 * i)], y.Download());
    }

    [Test]
    public static void NumbersConvertToArgumentsOfTheirKind()
    {
        Arg[] integers = [(byte)7, (sbyte)7, (short)7, (ushort)7, 7, 7u, 7L, 7UL, (nint)7, (nuint)7];
        foreach (Arg arg in integers) Assert.Equal(new(ArgKind.Int, null, 7, 0), arg);
        Assert.Equal<Arg>(new(ArgKind.Int, null, -1, 0), ulong.MaxValue);
        Assert.Equal<Arg>(new(ArgKind.Float, null, 0, 0.5), 0.5f);
        Assert.Equal<Dim>(new(5, 1, 1), 5);
    }
}
