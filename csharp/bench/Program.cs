// Times gpupool from C#, beside the CUDA driver if there is a GPU, and prints a line of JSON for each figure.
using GpuPool;
using GpuPool.Bench;

using var pool = new Pool(Environment.GetEnvironmentVariable("GPUPOOL_TEST_DEVICE"));
new PoolBench(pool).Run();
if (pool.Info() is { Driver: "cuda" } device) new DriverBench((int)device.Ordinal).Run();
