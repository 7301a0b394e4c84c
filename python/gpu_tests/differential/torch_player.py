"""Plays programs through PyTorch."""

import torch

from . import program as p
from .player import PER_THREAD_HANDLE, Player


class TorchPlayer(Player):
    current = staticmethod(torch.cuda.stream)
    external_stream = staticmethod(torch.cuda.ExternalStream)
    spin = staticmethod(torch.cuda._sleep)
    empty_cache = staticmethod(torch.cuda.empty_cache)

    def framework_streams(self):
        torch.cuda.synchronize()  # makes the context current
        streams = {p.DEFAULT: torch.cuda.default_stream()}
        streams |= {stream: torch.cuda.Stream() for stream in p.OWN}
        return streams | dict.fromkeys(p.PER_THREAD, self.external_stream(PER_THREAD_HANDLE))

    def handle(self, stream):
        return stream.cuda_stream

    def prepare(self, rows):
        self.results = torch.zeros(rows, p.SAMPLES, dtype=torch.int32, device="cuda")
        self.results.add_(0)
        # The first graph allocates the random generator's state and the last one frees it. A graph
        # that outlives the program keeps those two hidden steps out of it.
        with self.current(self.streams[p.OWN[0]]):
            self.begin_capture(None, "lasting")
            self.results.add_(0)
            self.end_capture(None, "lasting")

    def set_limit(self, nbytes):
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((nbytes or total) / total)

    def live_and_reserved_bytes(self):
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def full(self, words, value):
        return torch.full((words,), value, dtype=torch.int32, device="cuda")

    def add(self, array, amount):
        array.add_(amount)

    def sample(self, array, stride, row):
        samples = array[::stride]
        row[: len(samples)].add_(samples)

    def begin_capture(self, _stream, graph):
        # In the global mode, stock's cudaMalloc on another thread would break the capture.
        self.graphs[graph] = torch.cuda.CUDAGraph()
        self.graphs[graph].capture_begin(capture_error_mode="thread_local")

    def end_capture(self, _stream, graph):
        self.graphs[graph].capture_end()

    def replay(self, graph):
        graph.replay()

    def enter_private_pool(self, exits):
        exits.enter_context(torch.cuda.use_mem_pool(torch.cuda.MemPool()))
        torch.empty(1024, device="cuda")
