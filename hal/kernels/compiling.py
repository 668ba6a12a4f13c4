"""Making a kernel: choosing the form that a backend can run, and having it compiled."""

import inspect
import weakref
from typing import Any

from hal.engine.lifetime import Handle
from hal.engine.memory import Engine
from hal.kernels.launching import Launchable
from hal.plugin import Backend, Interface, Program, Reflected

#: By the ids of its backend and its handle.
_living: "weakref.WeakValueDictionary[tuple[int, int], Compiled]" = weakref.WeakValueDictionary()


class Compiled(Launchable):
    """A backend's kernel. Commands hold it, so it outlives `Kernel.free` for as long as they do."""

    _handle: Handle | None = None

    def __init__(self, engine: Engine, forms: dict[str, Any], entry: str | None) -> None:
        program, interface = _choose(engine, forms, entry)
        self.form = program.form
        self.engine = engine
        self._handle = engine.call_slow_hook("hal_kernel", (program,), engine.own)
        value = self._handle.value
        own = value.interface if isinstance(value, Reflected) else program.interface
        super().__init__(engine, value, own, interface)
        self.name = _function_name(program.code) if own is None else own.entry
        if own is not None and own.entry == "main":  # as every GLSL kernel is called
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
    return str(getattr(getattr(function, "func", function), "__name__", "kernel"))


def _choose(
    engine: Engine, forms: dict[str, Any], entry: str | None
) -> tuple[Program, Interface | None]:
    # Not at the top: most processes, such as workers, never make a kernel.
    from hal.kernels.reflection import reflect
    from hal.kernels.tools import compile_glsl, validate

    engine.check_open()
    given = {form: code for form, code in forms.items() if code is not None}
    if entry is not None and not isinstance(entry, str):
        raise TypeError(f"entry must be the name of a function, not {entry!r}.")
    function = given.get("python", print)
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"python must be a plain function, not {function!r}.")
    if not isinstance(given.get("glsl", ""), str):
        raise TypeError(f"glsl must be source text, not {type(given['glsl']).__name__}.")
    interface = None
    if "spirv" in given:
        given["spirv"] = _as_bytes(given["spirv"])
        interface = reflect(given["spirv"], entry)
    accepted = engine.hooks.owner.kernel_forms
    for form in accepted:
        if form == "spirv" and form in given:
            assert interface is not None
            validate(given[form], interface.version)
        elif form == "spirv" and "glsl" in given:
            given[form] = compile_glsl(given["glsl"])
            interface = reflect(given[form], None)
        elif form not in given:
            continue
        own = interface if form == "spirv" else None
        return Program(form=form, code=given[form], entry=entry, interface=own), interface
    if not accepted:
        raise ValueError(f"The backend of {engine.info.id} runs no kernels. Open another.")
    needed = [f"{form}=" for form in accepted] + ["glsl="] * ("spirv" in accepted)
    raise ValueError(
        f"{engine.info.id} needs a kernel given as {' or '.join(needed)}, but this one has "
        f"{', '.join(f'{form}=' for form in given) or 'no form at all'}. Add that form."
    )


def _as_bytes(code: Any) -> bytes:
    try:
        return memoryview(code).tobytes()
    except TypeError:
        raise TypeError(
            f"spirv must be the bytes of a module, not {type(code).__name__}. "
            "For a file, pass Path(name).read_bytes()."
        ) from None
