"""Two simulated NVIDIA GPUs, behind stand-ins for CuPy's flat `runtime` and `driver` functions.

The rules come from the comments in NVIDIA's headers (cuda_runtime_api.h, cuda.h, driver_types.h)
and from CuPy's source. What those call undefined, or what would block the host, is a *violation*
here: it is raised, and also logged in case it is swallowed. NVRTC needs no GPU, so it is the real
one. g++ then compiles the same source for the host, and that is what a launch runs.
"""

from support.cuda_sim import host, launches
from support.cuda_sim.driver import Driver
from support.cuda_sim.machine import Machine
from support.cuda_sim.nvrtc import Nvrtc
from support.cuda_sim.runtime import Runtime


def install(setattr=setattr, seed=0):
    """Put a new machine under the plugin, and return it."""
    from plughal_cuda import api

    machine = Machine(seed)
    machine.runtime, machine.driver = Runtime(machine), Driver(machine)
    setattr(api, "runtime", machine.runtime)
    setattr(api, "driver", machine.driver)
    setattr(api, "nvrtc", Nvrtc())
    setattr(api, "_listed", [])
    if host.IS_SANITIZED:
        from plughal_cuda.kernels import Kernel

        setattr(Kernel, "values_for", launches.noting_tensors(machine, Kernel.values_for))
    return machine
