using System.Globalization;

namespace GpuPool.Tests;

/// <summary>The state of one scenario: its names, and what it must close.</summary>
internal sealed partial class Player : IDisposable
{
    private readonly Rig _rig = new();
    private readonly Dictionary<string, object> _names;
    private readonly Stack<GpuObject> _opened = new();
    private readonly string _recording = Path.Join(Path.GetTempPath(), $"gpupool-{Guid.NewGuid()}.csv");
    private readonly bool _typedGuards;
    private Stall? _stall;
    private int _callbacks;

    public Player(bool typedGuards)
    {
        _typedGuards = typedGuards;
        _names = new() { ["p"] = _rig.Pool, ["a"] = _rig.A, ["b"] = _rig.B };
    }

    public void Play(Step step)
    {
        object?[] arguments = [.. step.Arguments.Select(Resolve)];
        if (step.Failure is [string code, .. string[] text])
        {
            var failure = Assert.Throws<GpuException>(() => Perform(step.Verb, arguments), string.Join(' ', text));
            Assert.Equal(ParseEnum<Code>(code), failure.Code);
            Assert.Equal($"Gpu{failure.Code}Exception", failure.GetType().Name);
            return;
        }

        object[] results = Perform(step.Verb, arguments);
        Assert.True(step.Results.Length <= results.Length);
        foreach ((string word, object result) in step.Results.Zip(results)) Bind(word, result);
    }

    public void Dispose()
    {
        using (_rig)
        {
            _stall?.Dispose();
            foreach (GpuObject opened in _opened) Close(opened);
        }
        File.Delete(_recording);
    }

    private object? Resolve(string word) =>
        word == "-" ? null : long.TryParse(word, out long number) ? number : _names.GetValueOrDefault(word, word);

    private void Bind(string word, object result)
    {
        if (result is GpuObject opened) _opened.Push(opened);
        else result = Convert.ToInt64(result, CultureInfo.InvariantCulture);

        if (long.TryParse(word, out long expected)) Assert.Equal(expected, result);
        else if (word != "_") _names.Add(word, result);
    }

    private static T ParseEnum<T>(string word) where T : struct => Enum.Parse<T>(word.Replace("_", ""), ignoreCase: true);
}
