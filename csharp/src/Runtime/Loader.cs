using System.Reflection;

namespace GpuPool;

/// <summary>Finds and checks libgpupool.so, on the first call.</summary>
internal static class Loader
{
    internal const string Name = "gpupool";

    private const string Remedy =
        "Reference the GpuPool package, which carries the library, or run `make lib` in its source " +
        "tree and set GPUPOOL_LIBRARY to build/libgpupool.so.";

    private static readonly object s_lock = new();
    private static nint s_library;

    internal static nint Resolve(string name, Assembly assembly, DllImportSearchPath? searchPath)
    {
        if (name != Name) return 0;
        lock (s_lock)
        {
            if (s_library == 0)
            {
                s_library = Checked(Load(assembly, searchPath));
                // The library's own exit handler is too late: no callback may reach a runtime that has shut down.
                AppDomain.CurrentDomain.ProcessExit += (_, _) => Gpu.Quiesce();
            }
            return s_library;
        }
    }

    private static nint Load(Assembly assembly, DllImportSearchPath? searchPath)
    {
        string? path = Environment.GetEnvironmentVariable("GPUPOOL_LIBRARY");
        try
        {
            return string.IsNullOrEmpty(path) ? NativeLibrary.Load(Name, assembly, searchPath) : NativeLibrary.Load(path);
        }
        catch (Exception cause) when (cause is DllNotFoundException or BadImageFormatException)
        {
            string tried = string.IsNullOrEmpty(path) ? "libgpupool.so" : $"{path}, which GPUPOOL_LIBRARY names";
            throw new DllNotFoundException($"Cannot load {tried}. {Remedy}", cause);
        }
    }

    private static unsafe nint Checked(nint library)
    {
        if (!NativeLibrary.TryGetExport(library, "gpupool_abi_version", out nint getVersion))
            throw Mismatch("is not gpupool");

        uint version = ((delegate* unmanaged<uint>)getVersion)();
        if (version != Native.AbiVersion)
            throw Mismatch($"has ABI version {version}, but this assembly needs version {Native.AbiVersion}");

        foreach (string symbol in Native.Symbols.Append(nameof(Native.gpupool_last_error_is_hopeless)))
        {
            if (!NativeLibrary.TryGetExport(library, symbol, out _))
                throw Mismatch($"is older than this assembly: it lacks {symbol}");
        }
        return library;
    }

    private static DllNotFoundException Mismatch(string problem) => new($"The library that was found {problem}. {Remedy}");
}
