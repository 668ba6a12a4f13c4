"""The one address space of the GPUs and the host. The GPUs' part is out of the host's reach."""

import bisect
import ctypes
import mmap
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from support.cuda_sim.windows import Window

_GARBAGE = 0xA5


@dataclass(eq=False)
class Region:
    #: "device", "imported", "pinned" or "registered".
    kind: str
    gpu: int
    data: np.ndarray = field(repr=False)
    #: Where kernels find it, and where the host does. They may differ for registered memory.
    address: int
    host_address: int = 0
    is_writable: bool = True
    #: The file behind it, once it is shared with another process.
    file: object = None
    #: If it is imported: its handle, and how many times its context has opened that.
    handle: bytes | None = None
    opens: int = 1
    #: The mapping at `address`, unless that is the host's own.
    window: Window | None = None

    @property
    def is_on_gpu(self):
        return not self.host_address


class AddressSpace:
    def __init__(self, machine):
        self._machine = machine
        self._starts, self._regions = [], {}
        self._tables = {}

    def regions(self):
        return list(dict.fromkeys(self._regions.values()))

    def used(self, gpu):
        return sum(r.data.nbytes for r in self.regions() if (r.kind, r.gpu) == ("device", gpu))

    def add(self, kind, data, host_address=0, has_window=True, **details):
        window = Window(address_of(data), data.nbytes) if has_window else None
        address = host_address if window is None else window.address
        gpu = self._machine.thread.gpu
        region = Region(kind, gpu, data, address, host_address, window=window, **details)
        self._tables.clear()
        for start in {address, host_address} - {0}:
            bisect.insort(self._starts, start)
            self._regions[start] = region
        return region

    def base(self, address, kind):
        region = self._regions.get(address)
        is_right = region is not None and region.kind == kind
        self._machine.require(is_right, f"{address:#x} is not the base of live {kind} memory")
        return region

    def remove(self, address, kind):
        region = self.base(address, kind)
        self._machine.check_unused(region, f"{kind} memory is freed")
        for start in {region.address, region.host_address} - {0}:
            self._starts.remove(start)
            del self._regions[start]
        self._tables.clear()
        if region.window is not None:
            region.window.close()
        return region

    def windows_for(self, gpu):
        """The start, size and protection of each that this GPU's kernels may reach."""
        peers = self._machine.peers
        if (key := (gpu, len(peers))) not in self._tables:
            words = []
            for each in self.regions():
                is_near = not each.is_on_gpu or each.gpu == gpu or (gpu, each.gpu) in peers
                if is_near and each.window is not None:
                    protection = mmap.PROT_READ | mmap.PROT_WRITE * each.is_writable
                    words += each.window.start, each.window.nbytes, protection
            self._tables[key] = (ctypes.c_size_t * len(words))(*words)
        return self._tables[key]

    def find(self, address):
        """Return the region that holds an address and the offset in it, or None and 0."""
        if index := bisect.bisect_right(self._starts, address):
            start = self._starts[index - 1]
            if address - start < (region := self._regions[start]).data.nbytes:
                return region, address - start
        return None, 0

    def overlaps(self, address, nbytes):
        index = bisect.bisect_left(self._starts, address + nbytes)
        return bool(index) and self._starts[index - 1] + self._length(index - 1) > address

    def _length(self, index):
        return self._regions[self._starts[index]].data.nbytes

    def range(self, address, nbytes, writing):
        """Return a region, and a function that gives these bytes of it when the time comes."""
        region, offset = self.find(address)
        require = self._machine.require
        require(region, f"{address:#x} is pageable or freed, so this would block or crash")
        require(offset + nbytes <= region.data.nbytes, "the range runs past its allocation")
        require(region.is_writable or not writing, "the range is registered as read-only")
        return region, lambda: region.data[offset : offset + nbytes]


def garbage(nbytes):
    data = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)
    data[...] = _GARBAGE
    return data


def garbage_for_gpu(nbytes):
    """It is aligned to 256, as promised, and ends as near to the end of its pages as it can."""
    skipped = -(nbytes + -nbytes % 256) % mmap.PAGESIZE
    data = np.frombuffer(
        mmap.mmap(-1, skipped + nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8
    )
    data[...] = _GARBAGE
    return data[skipped:]


def address_of(data):
    return data.__array_interface__["data"][0]


def host_bytes(address, nbytes):
    """It does not keep them mapped, just as a driver does not."""
    return np.frombuffer((ctypes.c_uint8 * nbytes).from_address(address), np.uint8)


def host_permissions(address, nbytes):
    """Those of each mapping that the range lies in, or None if a part of it is not mapped."""
    found, stop = [], address + nbytes
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        first, last = (int(end, 16) for end in span.split("-"))
        if first <= address < last:
            found.append(permissions)
            if (address := last) >= stop:
                return found
    return None
