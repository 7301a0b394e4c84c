using System.Reflection;

namespace GpuPool.Tests;

/// <summary>Marks a static method as a test. It may return a task.</summary>
[AttributeUsage(AttributeTargets.Method)]
internal sealed class TestAttribute : Attribute;

internal sealed class SkipException(string reason) : Exception(reason);

internal sealed record TestCase(string Name, Action Run);

internal static class Runner
{
    private static readonly TimeSpan s_hang = TimeSpan.FromSeconds(100);

    public static IEnumerable<TestCase> Discover() =>
        from type in typeof(Runner).Assembly.GetTypes()
        from method in type.GetMethods(BindingFlags.Public | BindingFlags.Static)
        where method.IsDefined(typeof(TestAttribute))
        select new TestCase($"{type.Name}.{method.Name}", () => Invoke(method));

    /// <summary>Runs the tests one by one, and returns the exit status.</summary>
    public static int Run(IEnumerable<TestCase> tests)
    {
        int passed = 0, failed = 0, skipped = 0;
        foreach (TestCase test in tests)
        {
            using var watchdog = new Timer(_ => Environment.FailFast($"{test.Name} hung"), null, s_hang, s_hang);
            try
            {
                test.Run();
                passed++;
            }
            catch (SkipException skip)
            {
                Console.WriteLine($"skip {test.Name}: {skip.Message}");
                skipped++;
            }
            catch (Exception failure)
            {
                Console.WriteLine($"FAIL {test.Name}: {failure}");
                failed++;
            }
        }
        Console.WriteLine($"{passed} passed, {failed} failed, {skipped} skipped");
        return failed == 0 && passed > 0 ? 0 : 1;
    }

    private static void Invoke(MethodInfo test) =>
        (test.Invoke(null, BindingFlags.DoNotWrapExceptions, null, null, null) as Task)?.GetAwaiter().GetResult();
}
