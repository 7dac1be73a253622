"""A GPU that does no work until the host waits for it, and objects to what a real one might get wrong.

Order is tracked with vector clocks, so two uses of a buffer that no event or wait separates are a fault
however they happen to run. Time is simulated: each kind of work takes what `duration_ms` says.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

POISON = 0xFF  # NaN in every float type
OUT_OF_MEMORY, INVALID_DEVICE, NOT_READY, ILLEGAL_ADDRESS, CAPTURE_INVALIDATED = 2, 101, 600, 700, 901
ERROR_TEXTS = {
    OUT_OF_MEMORY: "out of memory",
    35: "CUDA driver version is insufficient for CUDA runtime version",
    INVALID_DEVICE: "invalid device ordinal",
    NOT_READY: "device not ready",
    ILLEGAL_ADDRESS: "an illegal memory access was encountered",
    CAPTURE_INVALIDATED: "operation failed due to a previous error during capture",
}


class MisuseError(AssertionError):
    """Undefined behaviour on real hardware."""


class StatusError(Exception):
    """A CUDA error code, which each fake package reports in its own way."""


@dataclass(eq=False)
class Buffer:
    kind: str
    data: np.ndarray
    uses: list = field(default_factory=list)  # (stream, tick, writes, name), since the last write


@dataclass(eq=False)
class Stream:
    kind = "stream"
    queue: deque = field(default_factory=deque)
    clock: Counter = field(default_factory=Counter)
    time_ms: float = 0.0
    captured: list | None = None
    capture_broken: bool = False


@dataclass(eq=False)
class Event:
    kind = "event"
    clock: Counter | None = None
    time_ms: float = 0.0


@dataclass(eq=False)
class Held:
    """Anything else that must be released."""

    kind: str
    work: list = field(default_factory=list)
    uses: list = field(default_factory=list)


@dataclass
class Work:
    """`reads` and `writes` are handles. `check` runs at each launch, and `run` when the host waits."""

    name: str
    run: object
    reads: tuple = ()
    writes: tuple = ()
    check: object = None


class FakeDevice:
    def __init__(self):
        self.names = ["Fake GPU", "Second Fake GPU"]
        self.has_driver = True
        self.compute_capability = (9, 0)
        self.dla_cores = 0
        self.plugin_libraries = []  # those that were given to the registry
        self.memory_bytes = 8 << 30
        self.duration_ms = {"h2d": 1.0, "compute": 3.0, "d2h": 0.5}
        self.current = None  # the index of the device in use
        self.live, self.faults, self.calls = {}, [], []
        self._failures, self._sticky = {}, None
        self._handles = itertools.count(1 << 40, 1 << 32)
        self._order = itertools.count()
        self._host_clock, self._host_ms = Counter(), 0.0

    def fail(self, call, error, *, after=0):
        """Make one call fail, with a CUDA error code or an exception. `call` None counts every call."""
        self._failures[call] = [after, error]

    def recover(self):
        self._failures, self._sticky = {}, None

    def call(self, name):
        self.calls.append(name)
        for key in (name, None):
            if key in self._failures:
                self._failures[key][0] -= 1
                if self._failures[key][0] < 0:
                    error = self._failures.pop(key)[1]
                    if error == ILLEGAL_ADDRESS:  # it ends all work, and every later call fails with it
                        self._sticky = error
                    raise StatusError(error) if isinstance(error, int) else error
        if self._sticky:
            raise StatusError(self._sticky)

    def misuse(self, message):
        self.faults.append(message)
        raise MisuseError(message)

    def problems(self):
        """Every misuse so far, and whatever has not been released."""
        return [*self.faults, *(f"leaked: {item.kind}" for item in self.live.values())]

    def select(self, index):
        self.call("select")
        if not 0 <= index < len(self.names):
            raise StatusError(INVALID_DEVICE)
        self.current = index

    def create(self, item, handle=None):
        if self.current is None:
            self.misuse(f"{item.kind} made with no current device")
        self.call(f"create {item.kind}")
        handle = handle or next(self._handles)
        self.live[handle] = item
        return handle

    def allocate(self, size, *, pinned=False):
        used = sum(item.data.size for item in self.live.values() if item.kind == "device memory")
        if size <= 0:
            self.misuse("an allocation of no bytes")
        if size + (0 if pinned else used) > self.memory_bytes:
            raise StatusError(OUT_OF_MEMORY)
        data = np.full(size, POISON, np.uint8)
        if pinned:
            return self.create(Buffer("pinned memory", data), data.ctypes.data)
        return self.create(Buffer("device memory", data))

    def get(self, handle, kind):
        item = self.live.get(handle)
        if item is None or item.kind != kind:
            self.misuse(f"not a live {kind}: {handle}")
        return item

    def release(self, handle, kind):
        item = self.get(handle, kind)
        del self.live[handle]
        self.call(f"release {kind}")
        unfinished = [use for use in getattr(item, "uses", ()) if use[1] > self._host_clock[use[0]]]
        if unfinished or getattr(item, "queue", None) or getattr(item, "captured", None) is not None:
            self.misuse(f"{kind} released while in use")

    def release_quietly(self, handle, kind):
        """For destructors, which cannot raise. A misuse stays in `faults`."""
        try:
            self.release(handle, kind)
        except (MisuseError, StatusError):
            return

    def bytes_at(self, address, size, kind="device memory"):
        data = self.get(address, kind).data
        if size > data.size:
            self.misuse(f"{size} bytes do not fit {data.size} of {kind}")
        return data[:size]

    def copy(self, name, target, source, size, stream):
        self.call(name)
        kinds = ("device memory", "pinned memory")[:: 1 if name == "h2d" else -1]
        into, out_of = self.bytes_at(target, size, kinds[0]), self.bytes_at(source, size, kinds[1])
        promised = out_of.copy() if name == "h2d" else None

        def run():
            if promised is not None and not np.array_equal(promised, out_of):
                self.misuse("pinned memory reused before its copy was done")
            into[:] = out_of

        self.launch(stream, Work(name, run, reads=(source,), writes=(target,)))
        if name == "d2h":
            into[:] = POISON

    def launch(self, handle, work):
        stream = self.get(handle, "stream")
        if stream.captured is not None:
            stream.captured.append(work)
            return
        if work.check:
            work.check()
        stream.clock |= self._host_clock
        stream.clock[handle] += 1
        for used in (*work.reads, *work.writes):
            if used not in self.live:
                self.misuse(f"{work.name} uses something that was released")
            item, writes = self.live[used], used in work.writes
            for other, tick, wrote, name in item.uses:
                if (writes or wrote) and tick > stream.clock[other]:
                    self.misuse(f"{work.name} does not wait for {name}, which uses the same {item.kind}")
            kept = [] if writes else [use for use in item.uses if use[2] or use[0] != handle]
            item.uses = [*kept, (handle, stream.clock[handle], writes, work.name)]
        stream.time_ms = max(stream.time_ms, self._host_ms) + self.duration_ms.get(work.name, 0)
        stream.queue.append((next(self._order), stream.clock[handle], work))

    def record(self, event, handle):
        self.call("record")
        stream, event = self._not_capturing(handle), self.get(event, "event")
        event.clock, event.time_ms = stream.clock.copy(), max(stream.time_ms, self._host_ms)

    def stream_wait(self, handle, event):
        self.call("stream wait")
        stream, event = self._not_capturing(handle), self._recorded(event)
        stream.clock |= event.clock
        stream.time_ms = max(stream.time_ms, event.time_ms)

    def host_wait(self, event):
        self.call("host wait")
        self._finish(self._recorded(event))

    def drain(self, stream):
        self.call("drain")
        self._finish(self._not_capturing(stream))

    def elapsed_ms(self, start, end):
        self.call("elapsed")
        start, end = self._recorded(start), self._recorded(end)
        if not start.clock | end.clock <= self._host_clock:
            raise StatusError(NOT_READY)
        return end.time_ms - start.time_ms

    def begin_capture(self, handle):
        self.call("begin capture")
        self._not_capturing(handle).captured = []

    def end_capture(self, handle):
        stream = self.get(handle, "stream")
        work, broken = stream.captured, stream.capture_broken
        stream.captured, stream.capture_broken = None, False
        self.call("end capture")
        if broken or work is None:
            raise StatusError(CAPTURE_INVALIDATED)
        return self.create(Held("graph", work))

    def launch_graph(self, graph, stream):
        self.call("launch graph")
        for work in self.get(graph, "graph instance").work:
            self.launch(stream, Work(work.name, work.run, (*work.reads, graph), work.writes, work.check))

    def _not_capturing(self, handle):
        stream = self.get(handle, "stream")
        if stream.captured is not None:
            self.misuse("an event or a wait on a stream that is being captured")
        return stream

    def _recorded(self, handle):
        event = self.get(handle, "event")
        if event.clock is None:
            self.misuse("an event that was never recorded")
        return event

    def _finish(self, point):
        """Do the work that must precede `point`, and no more."""
        self._host_clock |= point.clock
        self._host_ms = max(self._host_ms, point.time_ms)
        due = []
        for handle, stream in self.live.items():
            while stream.kind == "stream" and stream.queue and stream.queue[0][1] <= self._host_clock[handle]:
                due.append(stream.queue.popleft())
        for _, _, work in sorted(due, key=lambda entry: entry[0]):
            work.run()
