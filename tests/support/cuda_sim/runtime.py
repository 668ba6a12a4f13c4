# ruff: noqa: N802, N803, N815  (the names are CuPy's)
"""The stand-in for `cupy.cuda.runtime`."""

import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from support.cuda_sim.ipc import SharedEvent, SharedFile
from support.cuda_sim.machine import (
    CAPTURE_INVALIDATED,
    INVALID_DEVICE,
    INVALID_HANDLE,
    INVALID_VALUE,
    LEGACY,
    MOST_SHARED_BYTES,
    NOT_READY,
    OUT_OF_MEMORY,
    RELAXED,
    StandIn,
    StatusError,
    Stream,
    Work,
    flat,
)
from support.cuda_sim.memory import (
    address_of,
    garbage,
    garbage_for_gpu,
    host_bytes,
    host_permissions,
)

_INSUFFICIENT_DRIVER, _NO_DEVICE, _NOT_SUPPORTED = 35, 100, 801
_PEER_ALREADY_ENABLED, _ALREADY_REGISTERED = 704, 712
_READ_ONLY, _PAGE, _BLOCK = 8, 4096, 2 << 20


@dataclass(eq=False)
class Event:
    gpu: int
    #: What its last record covers, as `Work.after` has it.
    after: object = None
    queries: int = 0
    shared: SharedEvent | None = None
    is_imported: bool = False
    #: If it keeps the time: that of its last record, in a list, once the stream has got there.
    time: list | None = None

    def state(self):
        if not self.is_imported:
            return self.after
        count = int(self.shared.counts[0])
        return lambda: self.shared.is_reached(count)


@dataclass(eq=False)
class Graph:
    gpu: int
    work: list


class GraphExec(Graph):
    pass


class CUDARuntimeError(StatusError):
    pass


class Runtime(StandIn):
    CUDARuntimeError = _error = CUDARuntimeError
    is_hip = False
    eventDefault, eventDisableTiming, eventInterprocess = 0, 2, 4
    hostAllocPortable, hostAllocMapped = 1, 2
    memcpyDefault = 4
    memoryTypeUnregistered, memoryTypeHost, memoryTypeDevice, memoryTypeManaged = range(4)
    streamNonBlocking = 1
    streamCaptureModeGlobal, streamCaptureModeRelaxed = 0, RELAXED

    def check_status(self, status):
        if status:
            raise CUDARuntimeError(status)

    # Devices

    @flat(needs_context=False)
    def driverGetVersion(self):
        return self._machine.driver_version

    @flat(needs_context=False)
    def getDeviceCount(self):
        machine = self._machine
        if machine.driver_version // 1000 < machine.build_version // 1000:
            raise StatusError(_INSUFFICIENT_DRIVER)
        machine.start()
        for status in machine.poisoned.values():  # any call may return an earlier launch's error
            raise StatusError(status)
        if not machine.gpu_count:
            raise StatusError(_NO_DEVICE)
        return machine.gpu_count

    @flat(needs_context=False)
    def getDeviceProperties(self, device):
        self._check_device(device)
        major, minor = divmod(self._machine.architecture, 10)
        return {
            "name": b"Simulated GPU",
            "totalGlobalMem": self._machine.capacity,
            "major": major,
            "minor": minor,
            "maxGridSize": ((1 << 31) - 1, 65535, 65535),
            "maxThreadsDim": (1024, 1024, 64),
            "maxThreadsPerBlock": 1024,
            "sharedMemPerBlockOptin": MOST_SHARED_BYTES,
            "warpSize": 32,
        }

    @flat(needs_context=False)
    def setDevice(self, device):
        self._check_device(device)
        self._machine.contexts.add(device)
        self._machine.thread.gpu = device

    def _check_device(self, device):
        self._machine.start()
        if not 0 <= device < self._machine.gpu_count:
            raise StatusError(INVALID_DEVICE)

    @flat
    def deviceCanAccessPeer(self, device, peerDevice):
        return int(self._machine.can_access_peers and device != peerDevice)

    @flat
    def deviceEnablePeerAccess(self, peerDevice):
        machine = self._machine
        if not machine.can_access_peers or peerDevice == machine.thread.gpu:
            raise StatusError(INVALID_DEVICE)
        if (machine.thread.gpu, peerDevice) in machine.peers:
            raise StatusError(_PEER_ALREADY_ENABLED)
        machine.peers.add((machine.thread.gpu, peerDevice))

    @flat
    def deviceSynchronize(self):
        machine, gpu = self._machine, self._machine.thread.gpu
        machine.unsafe_call(always=True)
        is_main = threading.current_thread() is threading.main_thread()
        machine.require(not is_main, "a wait in the driver keeps Ctrl-C out")
        targets = {stream: stream.queued for stream in machine.busy if stream.gpu == gpu}
        machine.block_until(lambda: machine.advance(targets))
        self.check_status(machine.poisoned.get(gpu, 0))

    # Memory

    @flat
    def malloc(self, size):
        machine = self._machine
        machine.unsafe_call()
        if machine.memory.used(machine.thread.gpu) + size > machine.capacity:
            raise StatusError(OUT_OF_MEMORY)
        return machine.memory.add("device", garbage_for_gpu(size)).address

    @flat
    def free(self, ptr):
        machine = self._machine
        machine.unsafe_call()
        region = machine.memory.remove(ptr, "device")
        machine.require(region.gpu == machine.thread.gpu, "memory is freed on another GPU")
        is_alone = region.file is None or region.file.close()
        machine.require(is_alone, "exported memory is freed before its importer has closed it")

    @flat
    def hostAlloc(self, size, flags):
        machine = self._machine
        machine.unsafe_call()
        machine.require(flags == 3, "only portable, mapped memory is modelled")
        if size > machine.capacity:
            raise StatusError(OUT_OF_MEMORY)
        data = garbage(size)
        return machine.memory.add("pinned", data, address_of(data), has_window=False).address

    @flat
    def freeHost(self, ptr):
        self._machine.unsafe_call()
        self._machine.memory.remove(ptr, "pinned")

    @flat
    def hostRegister(self, ptr, size, flags):
        machine = self._machine
        machine.unsafe_call()
        machine.require(flags & ~_READ_ONLY == 3, "only portable, mapped memory is modelled")
        if flags & _READ_ONLY and not machine.can_register_read_only:
            raise StatusError(_NOT_SUPPORTED)
        permissions = host_permissions(ptr, size)
        if not permissions or not (flags & _READ_ONLY or all("w" in p for p in permissions)):
            raise StatusError(INVALID_VALUE)
        if machine.memory.overlaps(ptr - ptr % _PAGE, size + ptr % _PAGE):
            raise StatusError(_ALREADY_REGISTERED)
        # Only a shared mapping can be given a second address.
        data, has_window = host_bytes(ptr, size), [each[-1] for each in permissions] == ["s"]
        machine.memory.add("registered", data, ptr, has_window, is_writable=not flags & _READ_ONLY)

    @flat
    def hostUnregister(self, ptr):
        machine = self._machine
        region = machine.memory.remove(ptr, "registered")
        machine.require(ptr == region.host_address, "it takes the address that was registered")
        machine.require(host_permissions(ptr, region.data.nbytes), "unmapped while registered")

    @flat
    def pointerGetAttributes(self, ptr):
        region, offset = self._machine.memory.find(ptr)
        if region is None:
            return SimpleNamespace(type=0, device=-2, devicePointer=0, hostPointer=0)
        return SimpleNamespace(
            type=self.memoryTypeDevice if region.is_on_gpu else self.memoryTypeHost,
            device=region.gpu,
            devicePointer=region.address + offset,
            hostPointer=region.host_address and region.host_address + offset,
        )

    @flat
    def memcpyAsync(self, dst, src, size, kind, stream):
        machine = self._machine
        machine.require(kind == self.memcpyDefault, "only cudaMemcpyDefault is modelled")
        on_gpus = {region.gpu for region in self._copy(dst, src, size, stream) if region.is_on_gpu}
        machine.require(on_gpus, "a copy from host to host blocks the host")
        machine.require(len(on_gpus) == 1, "between GPUs, only cudaMemcpyPeerAsync is modelled")

    @flat
    def memcpyPeerAsync(self, dst, dstDevice, src, srcDevice, size, stream):
        found = [(each.is_on_gpu, each.gpu) for each in self._copy(dst, src, size, stream)]
        self._machine.require(found == [(True, dstDevice), (True, srcDevice)], "the wrong GPUs")

    def _copy(self, to, start, nbytes, stream):
        machine = self._machine
        target, written = machine.memory.range(to, nbytes, writing=True)
        source, read = machine.memory.range(start, nbytes, writing=False)
        machine.require(not np.may_share_memory(written(), read()), "the ranges overlap")
        work = Work(lambda: np.copyto(written(), read()), uses=(target, source))
        machine.submit(machine.stream(stream), work)
        return work.uses

    @flat
    def memsetAsync(self, ptr, value, size, stream):
        machine = self._machine
        region, written = machine.memory.range(ptr, size, writing=True)
        machine.require(not region.is_on_gpu or region.gpu == machine.thread.gpu, "another GPU's")
        work = Work(lambda: written().fill(value & 0xFF), uses=(region,))
        machine.submit(machine.stream(stream), work)

    # Streams and events

    def _uncaptured(self, handle):
        stream = self._machine.stream(handle)
        self._machine.require(stream.captured is None, "this is not modelled during a capture")
        return stream

    @flat
    def streamCreateWithFlags(self, flags):
        self._machine.require(flags == self.streamNonBlocking, "the stream would block on others")
        return self._machine.add(Stream(self._machine.thread.gpu))

    @flat
    def streamDestroy(self, stream):
        self._uncaptured(stream)
        self._machine.get(stream, Stream, remove=True)

    @flat
    def eventCreateWithFlags(self, flags):
        if flags & self.eventInterprocess and not flags & self.eventDisableTiming:
            raise StatusError(INVALID_VALUE)
        event = Event(self._machine.thread.gpu)
        event.time = None if flags & self.eventDisableTiming else []
        if flags & self.eventInterprocess:
            event.shared = SharedEvent(SharedFile.holding(np.zeros(24, np.uint8)))
        return self._machine.add(event)

    @flat
    def eventDestroy(self, event):
        found = self._machine.get(event, Event, remove=True)
        if found.shared is not None:
            is_alone = found.shared.file.close()
            rule = "an exported event is destroyed before its importer has destroyed its own"
            self._machine.require(is_alone or found.is_imported, rule)

    @flat
    def eventRecord(self, event, stream):
        machine = self._machine
        found, queue = machine.get(event, Event), self._uncaptured(stream)
        machine.require(not found.is_imported, "recording an imported event is not modelled")
        if found.shared is not None:
            machine.submit(queue, work := Work())
            found.shared.record(machine, queue, work)
        if found.time is not None:
            found.time = noted = []
            machine.submit(queue, Work(lambda: noted.append(time.monotonic())))
        found.after, found.queries = (queue, queue.queued), 0

    @flat
    def eventElapsedTime(self, start, end):
        first, last = (self._machine.get(each, Event) for each in (start, end))
        if any(each.time is None or each.after is None for each in (first, last)):
            raise StatusError(INVALID_HANDLE)
        if not (first.time and last.time):
            raise StatusError(NOT_READY)
        return float(np.float32((last.time[0] - first.time[0]) * 1000))

    @flat
    def streamWaitEvent(self, stream, event, flags=0):
        machine = self._machine
        after = machine.get(event, Event, is_local=False).state()
        machine.require(after is not None, "an event that was never recorded orders nothing")
        machine.submit(self._uncaptured(stream), Work(after=after))

    @flat
    def eventQuery(self, event):
        machine = self._machine
        found = machine.get(event, Event)
        after = found.state()
        machine.require(after is not None, "an event that was never recorded is always done")
        found.queries += 1
        machine.drift()
        if callable(after):
            is_done = after()
        elif found.queries > 1:  # so that a mere look does not get the work done
            is_done = machine.advance({after[0]: after[1]})
        else:
            is_done = after[0].done >= after[1]
        return machine.poisoned.get(found.gpu, 0 if is_done else NOT_READY)

    # Graphs

    @flat
    def streamBeginCapture(self, stream, mode=RELAXED):
        self._machine.require(stream != LEGACY, "the legacy stream cannot be captured")
        found = self._uncaptured(stream)
        found.captured, found.is_invalidated = [], False
        found.mode, found.thread = mode, threading.get_ident()

    @flat
    def streamIsCapturing(self, stream):
        found = self._machine.stream(stream)
        if found.captured is not None and found.is_invalidated:
            raise RuntimeError("the capture is invalidated")  # CuPy's own, with no status
        return found.captured is not None

    @flat
    def streamEndCapture(self, stream):
        machine, found = self._machine, self._machine.stream(stream)
        machine.require(found.captured is not None, "the stream is not being captured")
        is_allowed = found.mode == RELAXED or found.thread == threading.get_ident()
        machine.require(is_allowed, "the capture ends on another thread")
        work, found.captured = found.captured, None
        if found.is_invalidated:
            raise StatusError(CAPTURE_INVALIDATED)
        return machine.add(Graph(found.gpu, work))

    @flat
    def graphInstantiate(self, graph):
        found = self._machine.get(graph, Graph)
        return self._machine.add(GraphExec(found.gpu, found.work))

    @flat
    def graphLaunch(self, graphExec, stream):
        machine = self._machine
        graph, queue = machine.get(graphExec, GraphExec), self._uncaptured(stream)
        live = {*machine.memory.regions(), *machine.handles.values()}
        for work in graph.work:
            machine.require(live.issuperset(work.uses), "the graph uses what has been freed")
            machine.submit(queue, Work(work.action, uses=(*work.uses, graph)))

    @flat
    def graphDestroy(self, graph):
        self._machine.require(type(self._machine.get(graph, Graph, True)) is Graph, "executable")

    @flat
    def graphExecDestroy(self, graphExec):
        graph = self._machine.get(graphExec, GraphExec, remove=True)
        self._machine.check_unused(graph, "a graph is destroyed")

    # Other processes

    @flat
    def ipcGetMemHandle(self, devPtr):
        region = self._machine.memory.base(devPtr, "device")
        # Other sizes may be cut from a larger block, all of which an importer would get.
        is_alone = region.data.nbytes % _BLOCK == 0
        self._machine.require(is_alone, "the handle would share the allocation's neighbours too")
        if region.file is None:
            region.file = SharedFile.holding(region.data)
            region.data = region.file.data
            region.window.show(address_of(region.data))
        return region.file.handle(b"memory..")

    @flat
    def ipcOpenMemHandle(self, handle, flags=1):
        machine = self._machine
        for region in machine.memory.regions():
            if (region.handle, region.gpu) == (handle, machine.thread.gpu):
                region.opens += 1
                return region.address
        file = SharedFile.opened(machine, b"memory..", handle)
        return machine.memory.add("imported", file.data, file=file, handle=handle).address

    @flat
    def ipcCloseMemHandle(self, devPtr):
        region = self._machine.memory.base(devPtr, "imported")
        if region.opens > 1:
            region.opens -= 1
        else:
            self._machine.memory.remove(devPtr, "imported").file.close()

    @flat
    def ipcGetEventHandle(self, event):
        found = self._machine.get(event, Event)
        self._machine.require(found.shared and not found.is_imported, "not an interprocess event")
        return found.shared.file.handle(b"event...")

    @flat
    def ipcOpenEventHandle(self, handle):
        machine = self._machine
        shared = SharedEvent(SharedFile.opened(machine, b"event...", handle))
        return machine.add(Event(machine.thread.gpu, shared=shared, is_imported=True))
