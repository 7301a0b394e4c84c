"""Gives an allocator the chance to hand out a freed array that a stalled stream has yet to read."""

import time

from gpu_tests import libcuda
from gpu_tests.differential.program import SAMPLES, sample_stride

SMALL_WORDS, LARGE_WORDS = 1 << 10, 1 << 22
INTACT = [7] * SAMPLES


def new_array_and_row(player, stream, words):
    """Returns the array in a list, which is its only reference, and a row to read it into."""
    player.empty_cache()
    row = player.full(SAMPLES, 0)
    with player.current(stream):
        held = [player.full(words, INTACT[0])]
    libcuda.synchronize()
    return held, row


def read(player, stream, array, row):
    with player.current(stream):
        player.sample(array, sample_stride(len(array)), row)


def overwrite(player, stream, words):
    """Fills whatever memory of that size the stream is given."""
    time.sleep(0.01)  # An event that the free recorded on an idle stream passes in this time.
    with player.current(stream):
        arrays = [player.full(words, -1) for _ in range(6)]
    libcuda.let_run(player.handle(stream))
    return arrays


def late_read(player, stall, words, owner, reader, thief, drop):
    """Returns what the reader saw. `drop` gets the list that holds the array, and empties it."""
    held, row = new_array_and_row(player, owner, words)
    with stall(player.handle(reader)):
        read(player, reader, held[0], row)
        drop(held)
        overwrite(player, thief, words)
    libcuda.synchronize()
    return row.tolist()


def drop_under(player, stream):
    def drop(held):
        with player.current(stream):
            held.clear()

    return drop
