namespace GpuPool;

public static partial class Gpu
{
    /// <summary>
    /// Raised with an exception that a callback threw, on the callback's thread. With no handler, the
    /// exception is printed to standard error. The library carries on either way.
    /// </summary>
    public static event Action<Exception>? CallbackFailed;

    internal static void ReportCallbackFailure(Exception exception)
    {
        try
        {
            (CallbackFailed ?? Print)(exception);
        }
        catch (Exception fromHandler)
        {
            Print(new AggregateException(exception, fromHandler));
        }
    }

    private static void Print(Exception exception)
    {
        try
        {
            Console.Error.WriteLine($"Unhandled exception in a gpupool callback: {exception}");
        }
        catch (Exception)
        {
            // Nobody is left to tell, and unwinding into the library would end the process.
        }
    }
}
