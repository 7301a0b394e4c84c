"""Plays programs through CuPy."""

import cupy

from .. import libcuda
from . import program as p
from .player import Player

KERNELS = """
extern "C" __global__ void set_or_add(int* array, int words, int value, int keep) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
    array[i] = keep ? array[i] + value : value;
}
extern "C" __global__ void sample(const int* array, int words, int stride, int* row) {
  if (threadIdx.x * stride < words) row[threadIdx.x] += array[threadIdx.x * stride];
}
extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


class CupyPlayer(Player):
    def __init__(self):
        self.memory = cupy.get_default_memory_pool()
        module = cupy.RawModule(code=KERNELS)
        self.kernels = {
            name: module.get_function(name) for name in ("set_or_add", "sample", "spin")
        }
        super().__init__()

    def framework_streams(self):
        cupy.cuda.Device().synchronize()  # makes the context current
        streams = {p.DEFAULT: cupy.cuda.Stream.null}
        streams |= {stream: cupy.cuda.Stream(non_blocking=True) for stream in p.OWN}
        return streams | dict.fromkeys(p.PER_THREAD, cupy.cuda.Stream.ptds)

    def external_stream(self, handle):
        return cupy.cuda.Stream.from_external(libcuda.ForeignStream(handle))

    def handle(self, stream):
        return stream.ptr

    def current(self, stream):
        return stream

    def prepare(self, rows):
        self.results = cupy.zeros((rows, p.SAMPLES), "int32")

    def set_limit(self, nbytes):
        self.memory.set_limit(size=nbytes or 0)

    def empty_cache(self):
        self.memory.free_all_blocks()

    def live_and_reserved_bytes(self):
        return self.memory.used_bytes(), self.memory.total_bytes()

    def _set_or_add(self, array, value, keep):
        numbers = map(cupy.int32, (len(array), value, keep))
        self.kernels["set_or_add"]((min(512, len(array) // 256 + 1),), (256,), (array, *numbers))

    def full(self, words, value):
        array = cupy.empty(words, "int32")
        self._set_or_add(array, value, keep=False)
        return array

    def add(self, array, amount):
        self._set_or_add(array, amount, keep=True)

    def sample(self, array, stride, row):
        arguments = array, cupy.int32(len(array)), cupy.int32(stride), row
        self.kernels["sample"]((1,), (p.SAMPLES,), arguments)

    def spin(self, cycles):
        self.kernels["spin"]((1,), (1,), (cupy.int64(cycles),))

    def begin_capture(self, stream, _graph):
        stream.begin_capture()

    def end_capture(self, stream, graph):
        self.graphs[graph] = stream.end_capture()

    def replay(self, graph):
        graph.launch()

    def enter_private_pool(self, exits):
        exits.enter_context(cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc))
        cupy.empty(1024)
