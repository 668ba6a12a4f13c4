"""Making a kernel: having a backend compile the form that it can run."""

import weakref
from typing import Any

from hal.engine.lifetime import Handle
from hal.engine.memory import Engine
from hal.errors import BackendUnavailableError
from hal.kernels.fitting import as_orders
from hal.kernels.launching import Launchable
from hal.plugin import Backend, Reflected

#: By the ids of its backend and its handle.
_living: "weakref.WeakValueDictionary[tuple[int, int], Compiled]" = weakref.WeakValueDictionary()


class Compiled(Launchable):
    """A backend's kernel. Commands hold it, so it outlives `Kernel.free` for as long as they do."""

    _handle: Handle | None = None

    def __init__(self, engine: Engine, order: Any, *arguments: Any) -> None:
        """`arguments` are those of `Forms`."""
        # Not at the top: most processes, such as workers, never make a kernel.
        from hal.kernels.forms import Forms
        from hal.kernels.signature import Signature

        self.engine = engine
        engine.check_open()
        orders, forms = as_orders(order), Forms(*arguments)
        choice = forms.choose(engine)
        try:
            self._handle = engine.call_slow_hook("hal_kernel", (choice.program,), engine.own)
        except BackendUnavailableError as error:
            if choice.form != "slang":
                raise
            choice = forms.fallback(engine, error)
            self._handle = engine.call_slow_hook("hal_kernel", (choice.program,), engine.own)
        program, value = choice.program, self._handle.value
        own = value.interface if isinstance(value, Reflected) else program.interface
        interface = own or choice.other
        function = program.code if program.form == "python" and own is None else None
        signature = Signature(interface, function, choice.declared)
        signature.check_names(orders or ())
        super().__init__(engine, value, own, choice.other, signature, orders)
        self.form = choice.form
        #: A backend that reads no interface has each tensor's strides to go by.
        self.sees_strides = own is None
        self.workgroup = interface.workgroup if interface and interface.is_workgroup_fixed else None
        #: The kinds of slow or doubtful launch that have been logged.
        self.reported: set[str] = set()
        self.name = _function_name(program.code) if own is None else own.entry
        if own is not None and self.name == "main":  # as every GLSL kernel is called
            self.name += f"({', '.join(buffer.name for buffer in own.buffers)})"
        _living[id(engine.hooks.owner), id(value)] = self

    def __del__(self) -> None:
        if self._handle is not None:
            self.engine.retire(self._handle)


def name_of(backend: Backend, handle: object) -> str:
    """What to call a backend's kernel. An isolated device's process has only the handle."""
    compiled = _living.get((id(backend), id(handle)))
    return _function_name(handle) if compiled is None else compiled.name


def _function_name(function: object) -> str:
    while hasattr(function, "func"):  # as a partial has
        function = function.func
    return str(getattr(function, "__name__", "kernel"))
