"""The kernel."""

from typing import TYPE_CHECKING

from hal._facade import Facade
from hal.kernels.compiling import Compiled

if TYPE_CHECKING:
    from hal.kernels.signature import Parameter
    from hal.plugin import Constant


class Kernel(Facade[Compiled | None]):
    """Code that runs on a device, from `Device.kernel`. `Stream.launch` runs it."""

    def __init__(self, compiled: Compiled) -> None:
        self._inner = compiled
        self._form, self._name = compiled.form, compiled.name
        self._device_id = compiled.engine.info.id
        self._workgroup, self._signature = compiled.workgroup, compiled.signature
        self._constants = compiled.interface.constants if compiled.interface else ()

    @property
    def form(self) -> str:
        """Which of the given forms the backend runs. A GLSL kernel reports "spirv"."""
        return self._form

    @property
    def workgroup(self) -> tuple[int, int, int] | None:
        """The invocations in a workgroup along each axis, or None if that is not fixed."""
        return self._workgroup

    @property
    def parameters(self) -> "tuple[Parameter, ...]":
        """Its parameters, in launch order. Each has a `name`, `given_as`, `dtype` and `shape`."""
        parameters: tuple[Parameter, ...] = self._signature.parameters()
        return parameters

    @property
    def constants(self) -> "tuple[Constant, ...]":
        """The constants that it declares, each with its `name`, `id`, `dtype` and `value`."""
        return tuple(self._constants)

    def free(self) -> None:
        """Free the kernel. Launches that are already queued or captured are not affected."""
        self._inner = None

    def __repr__(self) -> str:
        state = ", freed" if self._inner is None else ""
        return f"<hal.Kernel {self._name} ({self._form}) on {self._device_id}{state}>"
