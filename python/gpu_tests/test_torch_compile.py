import copy

import pytest


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_matches_eager(torch, mode):
    from torch._dynamo.utils import counters

    nn = torch.nn
    eager = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).cuda()
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, mode=mode)
    for _ in range(5):
        x = torch.randn(32, 64, device="cuda")
        for forward, module in (eager, eager), (compiled, model):
            forward(x).square().mean().backward()
            with torch.no_grad():
                for parameter in module.parameters():
                    parameter -= 0.1 * parameter.grad
            module.zero_grad()
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert not counters["inductor"]["cudagraph_skips"]
    private = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0)]
    assert bool(private) == (mode == "reduce-overhead")


def test_a_new_branch_of_a_graph_tree_restores_a_checkpoint(torch):
    from torch._inductor.cudagraph_trees import get_manager

    first = torch.compile(lambda x: x * 2 + 1, mode="reduce-overhead")
    usual = torch.compile(lambda x: x * 3, mode="reduce-overhead")
    rare = torch.compile(lambda x: x - 5, mode="reduce-overhead")
    for step in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        middle = first(torch.full((4096,), float(step), device="cuda"))
        result = usual(middle) if step < 5 else rare(middle)
        value = 2 * step + 1
        assert set(middle.tolist()) == {value}
        assert set(result.tolist()) == {value * 3 if step < 5 else value - 5}
        del middle, result
    assert get_manager(0, create_if_none_exists=False).debug_checkpointing_counter > 0
