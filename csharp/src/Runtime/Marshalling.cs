using System.Text;

namespace GpuPool;

/// <summary>Converts the values whose managed and native forms differ.</summary>
internal static unsafe class Marshalling
{
    /// <summary>The most elements of a span that are converted on the stack.</summary>
    internal const int MostOnStack = 64;

    internal static byte[]? ToUtf8(string? text, [CallerArgumentExpression(nameof(text))] string? name = null)
    {
        if (text is null) return null;
        if (text.Contains('\0')) throw new GpuInvalidArgumentException($"{name} contains a NUL character");
        return Encoding.UTF8.GetBytes(text + '\0');
    }

    internal static string ReadString(byte* text) => Marshal.PtrToStringUTF8((nint)text) ?? "";

    internal static string TakeString(byte* text)
    {
        try
        {
            return ReadString(text);
        }
        finally
        {
            Native.gpupool_string_free(text);
        }
    }

    /// <summary>Saturates, since a <see cref="TimeSpan"/> reaches a hundred times as far.</summary>
    internal static long ToNanoseconds(TimeSpan time) =>
        long.CreateSaturating((Int128)time.Ticks * TimeSpan.NanosecondsPerTick);

    internal static TimeSpan FromNanoseconds(long nanoseconds) =>
        nanoseconds < 0 ? Timeout.InfiniteTimeSpan : new TimeSpan(nanoseconds / TimeSpan.NanosecondsPerTick);
}
