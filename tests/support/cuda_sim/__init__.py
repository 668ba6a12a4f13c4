"""Two simulated NVIDIA GPUs, behind stand-ins for CuPy's flat `runtime` and `driver` functions.

The rules come from the comments in NVIDIA's headers (cuda_runtime_api.h, cuda.h, driver_types.h)
and from CuPy's source. What those call undefined, or what would block the host, is a *violation*
here: it is raised, and also logged in case it is swallowed. NVRTC needs no GPU, so it is the real
one. A kernel's code is never run: a Python twin with its name is.
"""

from support.cuda_sim import twins  # noqa: F401  (it registers them)
from support.cuda_sim.driver import Driver
from support.cuda_sim.machine import Machine
from support.cuda_sim.runtime import Runtime


def install(setattr=setattr, seed=0):
    """Put a new machine under the plugin, and return it."""
    from plughal_cuda import api

    machine = Machine(seed)
    machine.runtime, machine.driver = Runtime(machine), Driver(machine)
    setattr(api, "runtime", machine.runtime)
    setattr(api, "driver", machine.driver)
    setattr(api, "_listed", [])
    return machine
