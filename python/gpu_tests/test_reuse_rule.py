"""The rule of PyTorch's and CuPy's own allocators, which their users' programs rely on."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

from gpu_tests import libcuda, races
from gpu_tests.differential.program import DEFAULT, EXTERNAL, OWN, PER_THREAD
from gpu_tests.races import INTACT, LARGE_WORDS, SMALL_WORDS

MIB = 1 << 20


def test_no_other_stream_gets_a_block_before_work_that_nobody_declared(player, stalls):
    reader, thief = player.streams[OWN[0]], player.streams[OWN[1]]
    bystander, spoiled = ThreadPoolExecutor(1), []
    cases = [(DEFAULT, LARGE_WORDS), (OWN[2], SMALL_WORDS), (EXTERNAL, LARGE_WORDS)]
    for stall, (name, words) in ((stall, case) for stall in stalls for case in cases):
        owner = player.streams[name]
        drops = {
            "under its own stream": races.drop_under(player, owner),
            "under the reader": races.drop_under(player, reader),
            "under the thief": races.drop_under(player, thief),
            "on another thread": lambda held: player.threads[0].submit(held.clear).result(),
        }
        for pool_is_open in False, True:
            exits = contextlib.ExitStack()
            if pool_is_open:
                bystander.submit(player.enter_private_pool, exits).result()
            for where, drop in drops.items():
                if races.late_read(player, stall, words, owner, reader, thief, drop) != INTACT:
                    spoiled.append(f"made on {name}, dropped {where}, {pool_is_open=}")
            bystander.submit(exits.close).result()
    assert spoiled == []
    assert player.left_behind() == (0, 0)


def test_a_branch_of_a_fork_does_not_get_the_input_of_another(player, stalls):
    trunk, branches = player.streams[DEFAULT], [player.streams[name] for name in OWN]
    for stall in stalls:
        inputs = [races.new_array_and_row(player, trunk, LARGE_WORDS) for _ in branches[1:]]
        outputs = []
        with contextlib.ExitStack() as stalled:
            for (held, row), (branch, following) in zip(
                inputs, itertools.pairwise(branches), strict=True
            ):
                stalled.enter_context(stall(player.handle(branch)))
                races.read(player, branch, held.pop(), row)
                outputs += races.overwrite(player, following, LARGE_WORDS)
        libcuda.synchronize()
        assert [row.tolist() for _, row in inputs] == [INTACT] * len(inputs)


def test_a_stream_reuses_its_block_at_once_wherever_it_was_dropped(player, stalls):
    user, held_mib = player.streams[OWN[0]], {}
    for stall in stalls:
        for name in DEFAULT, OWN[1], EXTERNAL, PER_THREAD[0]:
            owner = player.streams[name]
            libcuda.synchronize()
            player.empty_cache()
            with stall(player.handle(owner)), stall(player.handle(user)):
                for under in [owner, user] * 20:
                    with player.current(owner):
                        held = [player.full(LARGE_WORDS, 1)]
                    races.drop_under(player, under)(held)
                held_mib[name] = player.live_and_reserved_bytes()[1] // MIB
    assert max(held_mib.values()) <= 64, held_mib


def test_the_per_thread_streams_of_two_threads_are_not_one(player, stalls):
    stream, other_thread = player.streams[PER_THREAD[0]], player.threads[1]

    def drop_here_and_allocate_there(held):
        words = len(held.pop())
        other_thread.submit(races.overwrite, player, stream, words).result()

    def drop_and_allocate_there(held):
        other_thread.submit(drop_and_allocate, held).result()

    def drop_and_allocate(held):
        words = len(held[0])
        races.drop_under(player, stream)(held)
        races.overwrite(player, stream, words)

    thief = player.streams[OWN[0]]
    for stall in stalls:
        for words in SMALL_WORDS, LARGE_WORDS:
            for drop in drop_here_and_allocate_there, drop_and_allocate_there:
                seen = races.late_read(player, stall, words, stream, stream, thief, drop)
                assert seen == INTACT, f"{drop.__name__}, {words} words"
    assert player.left_behind() == (0, 0)
