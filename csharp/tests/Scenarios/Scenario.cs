namespace GpuPool.Tests;

/// <summary>One line of a scenario. bindings/README.md has the format.</summary>
internal sealed record Step(string Place, string Verb, string[] Arguments, string[] Results, string[] Failure)
{
    public static Step Parse(string place, string[] words)
    {
        int end = Array.FindIndex(words, word => word is "->" or "!");
        if (end < 0) return new(place, words[0], words[1..], [], []);
        string[] rest = words[(end + 1)..];
        return new(place, words[0], words[1..end], words[end] == "->" ? rest : [], words[end] == "!" ? rest : []);
    }
}

internal sealed record Scenario(string Name, string[] Tags, List<Step> Steps)
{
    /// <summary>Typed buffers take guards by another call than untyped ones, so each scenario is played both ways.</summary>
    public static IEnumerable<TestCase> Cases(string directory) =>
        from path in Directory.GetFiles(directory, "*.txt").Order()
        from scenario in Read(path)
        from typed in (bool[])[true, false]
        select new TestCase($"Scenario.{scenario.Name}{(typed ? "" : " (untyped)")}", () => scenario.Play(typed));

    private static List<Scenario> Read(string path)
    {
        List<Scenario> scenarios = [];
        int number = 0;
        foreach (string line in File.ReadLines(path))
        {
            number++;
            string[] words = line.Split('#')[0].Split(' ', StringSplitOptions.RemoveEmptyEntries);
            if (words is ["scenario", string name, .. string[] tags]) scenarios.Add(new(name, tags, []));
            else if (words is not []) scenarios[^1].Steps.Add(Step.Parse($"{path}:{number}", words));
        }
        return scenarios;
    }

    private void Play(bool typedGuards)
    {
        if (Tags.Contains("cuda")) Rig.NeedCuda();
        if (Tags.Contains("host") && !Rig.OnHost) throw new SkipException("it is for the host");

        using var player = new Player(typedGuards);
        foreach (Step step in Steps)
        {
            try
            {
                player.Play(step);
            }
            catch (Exception cause)
            {
                throw new AssertionException($"{step.Place}: {cause.Message}", cause);
            }
        }
    }
}
