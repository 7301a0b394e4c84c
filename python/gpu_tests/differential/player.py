"""The part of playing a program that is the same in every framework.

Events and external streams come straight from the driver. A subclass supplies the framework's
streams, arrays, kernels, graphs and pools.
"""

import contextlib
import ctypes
import gc
import time
from concurrent.futures import ThreadPoolExecutor

from .. import libcuda
from . import program as p

CYCLES_PER_MS = 1_700_000
PER_THREAD_HANDLE = 2


class Player:
    def __init__(self):
        self.threads = [ThreadPoolExecutor(1) for _ in range(p.THREADS)]
        self.bystander, self.open_pool = ThreadPoolExecutor(1), contextlib.ExitStack()
        self.arrays, self.graphs, self.results = {}, {}, None
        self.streams = self.framework_streams()
        self.streams[p.EXTERNAL] = self.external_stream(libcuda.new_stream())
        self.streams[p.FIRST_SHORT_LIVED] = self.external_stream(libcuda.new_stream())
        self.events = {}
        self._warm_up()

    def _warm_up(self):
        """Gives each thread a context and loads each kernel, since loading waits for the device."""
        steps = [p.OpenPool(0, p.DEFAULT), p.ClosePool(0, p.DEFAULT)]
        for thread, words in enumerate([1, 1000, 1 << 22]):
            where = thread, p.DEFAULT
            steps += [p.Allocate(*where, 0, words, 0), p.Add(*where, 0, 1), p.Sample(*where, 0, 0)]
            steps += [p.Delay(*where, 1), p.Drop(*where, 0)]
        self.play(p.Program(steps, [p.Row(0, 1, 0)], None))
        self.empty_cache()

    def play(self, program):
        """Returns the rows of the results, and drops everything."""
        self.prepare(len(program.rows))
        libcuda.synchronize()
        self.set_limit(program.limit_bytes)
        for index, step in enumerate(program.steps):
            try:
                self._take(step)
            except Exception as error:
                error.add_note(f"in step {index}: {step}")
                raise
        libcuda.synchronize()
        self.set_limit(None)
        rows, self.results = self.results.tolist(), None
        self.graphs.clear()
        while self.events:
            libcuda.call("cuEventDestroy_v2", self.events.popitem()[1])
        last = max(stream for stream in self.streams if stream.kind == "short-lived")
        self.streams[p.FIRST_SHORT_LIVED] = self.streams.pop(last)
        return rows

    def left_behind(self):
        """Empties the cache, and returns the bytes that are still live and still reserved."""
        for _ in range(5):
            self.empty_cache()
            if not any(left := self.live_and_reserved_bytes()):
                break
            # The driver reports the end of a graph from a thread of its own, a little later.
            gc.collect()
            time.sleep(0.02)
        return left

    def _take(self, step):
        match step:
            case p.OpenPool():
                self.bystander.submit(self.enter_private_pool, self.open_pool).result()
            case p.ClosePool():
                self.bystander.submit(self.open_pool.close).result()
            case p.Replace():
                self._record(step.stream)
                libcuda.destroy_stream(self.handle(self.streams.pop(step.stream)))
                self.streams[step.successor] = self.external_stream(libcuda.new_stream())
            case _:
                if isinstance(step, p.Wait) and step.other in self.streams:
                    self._record(step.other)
                self.threads[step.thread].submit(self._take_on_its_thread, step).result()

    def _record(self, stream):
        if stream not in self.events:
            self.events[stream] = libcuda.new_event()
        handle = ctypes.c_void_p(self.handle(self.streams[stream]))
        thread = self.threads[stream.number if stream.kind == "per-thread" else 0]
        thread.submit(libcuda.call, "cuEventRecord", self.events[stream], handle).result()

    def _take_on_its_thread(self, step):
        stream = self.streams[step.stream]
        handle = ctypes.c_void_p(self.handle(stream))
        with self.current(stream):
            match step:
                case p.Allocate():
                    self.arrays[step.array] = self.full(step.words, step.value)
                case p.Add():
                    self.add(self.arrays[step.array], step.amount)
                case p.Sample():
                    array = self.arrays[step.array]
                    self.sample(array, p.sample_stride(len(array)), self.results[step.row])
                case p.RecordStream():
                    self.arrays[step.array].record_stream(stream)
                case p.Drop():
                    del self.arrays[step.array]
                case p.Delay():
                    self.spin(step.milliseconds * CYCLES_PER_MS)
                case p.Wait():
                    libcuda.call("cuStreamWaitEvent", handle, self.events[step.other], 0)
                case p.Synchronize():
                    libcuda.call("cuStreamSynchronize", handle)
                case p.BeginCapture():
                    self.begin_capture(stream, step.graph)
                case p.BreakCapture():
                    libcuda.invalidate_capture(handle.value)
                case p.EndCapture(broken=False):
                    self.end_capture(stream, step.graph)
                case p.EndCapture(broken=True):
                    self._end_broken_capture(stream, step.graph)
                case p.Replay():
                    self.replay(self.graphs[step.graph])
                case p.DropGraph():
                    del self.graphs[step.graph]
                case p.EmptyCache():
                    self.empty_cache()
                case _:
                    raise TypeError(f"no player knows {step}")

    def _end_broken_capture(self, stream, graph):
        try:
            self.end_capture(stream, graph)
        except RuntimeError as error:
            if "previous error during capture" not in str(error):
                raise
        else:
            raise AssertionError("an invalidated capture ended without an error")
