using GpuPool;

using var pool = new Pool(); // the first GPU, or else the host
using GpuStream copy = pool.NewStream(), compute = pool.NewStream();
using GpuBuffer<float> x = pool.Alloc<float>(4, copy), y = pool.Alloc<float>(4, compute);

x.Upload([1, 2, 3, 4], copy);
y.CopyFrom(x, compute); // follows the upload, though it is on another stream

using Fence copied = compute.Fence();
await copied;
Console.WriteLine(string.Join(' ', y.Download())); // 1 2 3 4
