using GpuPool;
using GpuPool.Tests;

switch (args)
{
    case ["--child", string role]:
        Child.Play(role);
        return 0;
    case [string scenarios, .. string[] prefixes]:
        Rig.ScenarioDirectory = scenarios;
        Pool.Default(Rig.Device); // holds the CUDA context, which each test would otherwise create anew
        return Runner.Run(Scenario.Cases(scenarios).Concat(Runner.Discover())
            .Where(test => prefixes.Length == 0 || prefixes.Any(test.Name.StartsWith)));
    default:
        Console.Error.WriteLine("Usage: GpuPool.Tests SCENARIO_DIRECTORY [NAME_PREFIX...]");
        return 2;
}
