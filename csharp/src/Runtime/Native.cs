// Every import is blittable, so a call needs no marshalling stub and `bool` is one byte, as in C.
[assembly: DisableRuntimeMarshalling]
[module: SkipLocalsInit]

namespace GpuPool;

/// <summary>The C ABI. This part has the functions that do not come from package core.</summary>
internal static unsafe partial class Native
{
    static Native() => NativeLibrary.SetDllImportResolver(typeof(Native).Assembly, Loader.Resolve);

    [LibraryImport(Loader.Name)]
    internal static partial byte* gpupool_last_error();

    [LibraryImport(Loader.Name)]
    [return: MarshalAs(UnmanagedType.U1)]
    internal static partial bool gpupool_last_error_is_hopeless();

    [LibraryImport(Loader.Name)]
    internal static partial void gpupool_string_free(byte* text);
}
