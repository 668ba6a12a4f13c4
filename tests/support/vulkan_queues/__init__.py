"""A stand-in Vulkan device with several queues, which checks what is submitted to them.

lavapipe has one queue, and gives right data whatever barriers are missing. So each submission is
run on the real driver's first queue, to its end, and is judged apart from that by the
specification's rules, as if it had gone to a queue of its own and were still running.
"""

import importlib

from numpy.lib.array_utils import byte_bounds

from support.vulkan_queues.driver import Driver

QUEUES = 4
_CALLERS = ("batch", "device", "kernels", "memory", "stamps", "streams")
#: The core's modules that copy to or from mapped memory, and those that fill new staging memory.
_COPIERS = ("engine.staging", "transfer.batches")
_STAGERS = (*_COPIERS, "engine.filling")


def install(setattr, seed):
    """Put a stand-in under the next device to be opened, and no other. Return its `Order`."""
    from hal.engine.staging import copy_array, staged
    from plughal_vulkan import instance, kernels, memory

    driver = Driver(seed, is_coherent=bool(memory.COHERENT))
    for name in _CALLERS:
        setattr(importlib.import_module(f"plughal_vulkan.{name}"), "lib", driver)
    for adapter in instance.adapters():
        setattr(adapter, "families", [(adapter.families[0][0], QUEUES)])
    make_kernel = kernels.Kernel.__init__

    def noted_kernel(kernel, device, code, interface, *rest):
        make_kernel(kernel, device, code, interface, *rest)
        driver.parameters[kernel.pipeline] = interface.buffers

    def noted_copy(target, source, *rest):
        driver.touch(*byte_bounds(source), is_write=False)
        driver.touch(*byte_bounds(target), is_write=True)
        copy_array(target, source, *rest)

    def noted_staging(engine, nbytes, produce):
        def write(view, at):
            driver.touch(*byte_bounds(view[at : at + nbytes]), is_write=True)
            produce(view, at)

        return staged(engine, nbytes, write)

    setattr(kernels.Kernel, "__init__", noted_kernel)
    for name in _COPIERS:
        setattr(f"hal.{name}.copy_array", noted_copy)
    for name in _STAGERS:
        setattr(f"hal.{name}.staged", noted_staging)
    return driver.order
