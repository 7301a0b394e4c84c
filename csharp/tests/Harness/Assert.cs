namespace GpuPool.Tests;

internal sealed class AssertionException(string message, Exception? cause = null) : Exception(message, cause);

internal static class Assert
{
    /// <summary>How long to wait for what should come at once.</summary>
    public static readonly TimeSpan Patience = TimeSpan.FromSeconds(10);

    public static void True(bool condition, [CallerArgumentExpression(nameof(condition))] string what = "")
    {
        if (!condition) throw new AssertionException($"not true: {what}");
    }

    public static void Equal<T>(T expected, T actual, [CallerArgumentExpression(nameof(actual))] string what = "")
    {
        if (!EqualityComparer<T>.Default.Equals(expected, actual))
            throw new AssertionException($"{what} is {actual}, not {expected}");
    }

    public static void Elements<T>(ReadOnlySpan<T> expected, ReadOnlySpan<T> actual)
    {
        Equal(expected.Length, actual.Length);
        int same = expected.CommonPrefixLength(actual);
        if (same < expected.Length) Equal(expected[same], actual[same], $"element {same}");
    }

    public static void Contains(string part, string text) => True(text.Contains(part), $"\"{text}\" contains \"{part}\"");

    public static T Throws<T>(Action action, string message = "") where T : Exception
    {
        try
        {
            action();
        }
        catch (T exception)
        {
            Contains(message, exception.Message);
            return exception;
        }
        throw new AssertionException($"no {typeof(T).Name} was thrown");
    }

    public static void Eventually(Func<bool> condition, [CallerArgumentExpression(nameof(condition))] string what = "") =>
        True(SpinWait.SpinUntil(condition, Patience), what);
}
