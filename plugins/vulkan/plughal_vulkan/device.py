"""An open VkDevice, and what its streams, kernels and memory share."""

import itertools
from collections.abc import Callable
from typing import Any

from hal.errors import DeviceLostError, HalError
from plughal_vulkan.api import NULL, check, create, ffi, lib, strings, struct, vk
from plughal_vulkan.features import Features
from plughal_vulkan.instance import Adapter

_MAX_QUEUES = 4


class Device:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.features = features = Features(adapter)
        #: Why the device is lost, if it is.
        self.loss: str | None = None
        self.allocations = 0
        self._kept: list[tuple[Callable[..., None], Any]] = []
        #: Those of dropped streams, each with its value. A driver's thread may go on using one
        #: after it has reached that, so none is destroyed until the device is idle.
        self.spare_semaphores: list[tuple[Any, int]] = []
        # One family for every stream, so that no buffer ever changes owner.
        family, count = adapter.families[0]
        count = min(count, _MAX_QUEUES)
        info = struct(
            "VkDeviceCreateInfo",
            pNext=features.chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=struct(
                "VkDeviceQueueCreateInfo",
                queueFamilyIndex=family,
                queueCount=count,
                pQueuePriorities=ffi.new("float[]", [0.5] * count),
            ),
            enabledExtensionCount=len(features.extensions),
            ppEnabledExtensionNames=strings(features.extensions),
        )
        self.handle = create(lib.vkCreateDevice, "VkDevice", adapter.handle, info)
        queues = ffi.new("VkQueue[]", count)
        for index in range(count):
            lib.vkGetDeviceQueue(self.handle, family, index, queues + index)
        #: Streams take these in turn.
        self.queues = itertools.cycle(list(queues))
        flags = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        try:
            self.command_pool = self.keep("CommandPool", flags=flags, queueFamilyIndex=family)
        except BaseException:
            self.close()
            raise

    def make(self, kind: str, /, **fields: Any) -> Any:
        """Create a "Semaphore", say, from the fields of its VkSemaphoreCreateInfo."""
        info = struct(f"Vk{kind}CreateInfo", **fields)
        return create(getattr(lib, f"vkCreate{kind}"), f"Vk{kind}", self.handle, info)

    def keep(self, kind: str, /, **fields: Any) -> Any:
        """Like `make`, for an object that is destroyed with the device."""
        handle = self.make(kind, **fields)
        self._kept.append((getattr(lib, f"vkDestroy{kind}"), handle))
        return handle

    def take_semaphore(self) -> tuple[Any, int]:
        """Return a pointer to a timeline semaphore, and the value that it has reached."""
        if self.spare_semaphores:
            return self.spare_semaphores.pop()
        timeline = struct("VkSemaphoreTypeCreateInfo", semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        return ffi.new("VkSemaphore *", self.keep("Semaphore", pNext=timeline)), 0

    def function(self, name: str) -> Any:
        """One of an extension's functions, which the loader does not export."""
        return ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(self.handle, name.encode()))

    def check_work(self, result: int, action: str) -> None:
        """Like `check`, where any failure leaves queued commands unrun, and so loses the device."""
        try:
            check(result, action)
        except HalError as error:
            advice = "" if isinstance(error, DeviceLostError) else " Open the device again."
            self.loss = self.loss or f"{error}{advice}"
        if self.loss is not None:
            raise DeviceLostError(self.loss)

    def quiesce(self) -> None:
        """Before anything is destroyed: the core cannot tell what a lost device still runs."""
        if self.loss is not None:
            lib.vkDeviceWaitIdle(self.handle)

    def close(self) -> None:
        lib.vkDeviceWaitIdle(self.handle)
        for destroy, handle in reversed(self._kept):
            destroy(self.handle, handle, NULL)
        lib.vkDestroyDevice(self.handle, NULL)
