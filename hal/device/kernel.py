"""The kernel."""

from hal._facade import Facade
from hal.kernels.compiling import Compiled


class Kernel(Facade[Compiled | None]):
    """Code that runs on a device, from `Device.kernel`. `Stream.launch` runs it."""

    def __init__(self, compiled: Compiled) -> None:
        self._inner = compiled
        self._form, self._name = compiled.form, compiled.name
        self._device_id = compiled.engine.info.id

    @property
    def form(self) -> str:
        """The form that the backend took. GLSL has become "spirv"."""
        return self._form

    def free(self) -> None:
        """Give it up. Launches that are already queued or captured are not affected."""
        self._inner = None

    def __repr__(self) -> str:
        state = ", freed" if self._inner is None else ""
        return f"<hal.Kernel {self._name} ({self._form}) on {self._device_id}{state}>"
