"""Hook calls: straight to the backend, or through pluggy while a plugin wraps them."""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import pluggy

from hal._locks import RLock
from hal.errors import BackendUnavailableError
from hal.plugin.handles import Backend, DeviceInfo, Limits
from hal.plugin.specs import HOOK_SETS, HOST_ROLES, OPTIONAL_HOOKS, HookSpecs, board

_NAMES = tuple(name for name in dir(HookSpecs) if name.startswith("hal_"))
_OPTIONAL = frozenset(f"hal_{name}" for name in OPTIONAL_HOOKS)
_ROLES = {role: [f"hal_{name}" for name in names] for role, names in HOST_ROLES.items()}
_BOARDS = [f"hal_{name}" for name in board.OPTIONAL]
_lock = RLock()
#: Each makes a wrapper for one backend instance.
_makers: "list[Callable[[Hooks], object]]" = []
_live: "weakref.WeakSet[Hooks]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Hooks(HookSpecs):
    """One backend instance's hooks, to be called with positional arguments.

    Look a hook up at each use: `wrap` may rebind it.
    """

    #: The device that these are open on, for a trace to name.
    device_id = "host"

    def __init__(
        self, backend: Backend, host: Callable[[], Backend], only_roles: bool = False
    ) -> None:
        """With `only_roles`, all but `backend`'s channels and store comes from `host`."""
        self._manager = _new_manager()
        try:
            self._manager.register(backend)
            self._manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise _faulty(backend, str(error)) from error
        missing = [name for name in _NAMES if not self._caller(name).get_hookimpls()]
        _check_complete(backend, missing)
        #: Which of "channels" and "store" the backend itself has.
        self.roles = tuple(role for role, names in _ROLES.items() if names[0] not in missing)
        #: False if it has nothing else to offer, so that it needs no device.
        self.needs_device = "hal_alloc" not in missing or not self.roles
        if only_roles:
            missing = self._keep_only(backend, [n for role in self.roles for n in _ROLES[role]])
        for role in self.roles:  # the host's know nothing of this backend's channels or store
            missing = [name for name in missing if name not in _ROLES[role]]
        #: The backend whose memory and streams these are.
        self.owner = backend
        if gaps := [name for name in missing if "hal_alloc" in missing or name not in _OPTIONAL]:
            fallback = host()
            if "hal_alloc" in gaps:
                self.owner = fallback
            # Register only the gaps: under `firstresult`, a hook that returns None would go on
            # to run in the host backend as well.
            self._manager.register(
                _part_of(fallback, [n for n in gaps if getattr(fallback, n, None)])
            )
        self._has_own_limits = self.owner is not backend or "hal_open" not in gaps
        #: The hooks that may be called: all but the optional ones that the backend lacks.
        self.present = frozenset(name for name in _NAMES if self._caller(name).get_hookimpls())
        self._wrappers: dict[object, object] = {}
        with _lock:
            self.rewrap()
            _live.add(self)

    def open(self, info: DeviceInfo) -> Limits:
        """Call `hal_open`. What the limits offer is left out unless this backend's hooks do it."""
        self.device_id = info.id
        limits = self.hal_open(info) or Limits()
        features, item_types = limits.features, limits.item_types
        if not self._has_own_limits:  # they are the host backend's
            features = item_types = frozenset()
            if "hal_borrow" not in self.present:
                limits = dataclasses.replace(limits, dlpack_device=None)
        if "hal_dispatch" not in self.present:
            features -= {"indirect_launch", "dynamic_shared_memory"}
        if "hal_copy_items" not in self.present:
            item_types = frozenset()
        return dataclasses.replace(limits, features=features, item_types=item_types)

    def _caller(self, name: str) -> pluggy.HookCaller:
        caller: pluggy.HookCaller = getattr(self._manager.hook, name)
        return caller

    def _keep_only(self, backend: Backend, names: list[str]) -> list[str]:
        """Drop the backend's other hooks, and return their names."""
        part = _Part()
        for name in names:
            for each in self._caller(name).get_hookimpls():
                setattr(part, name, each.function)
        self._manager.unregister(backend)
        self._manager.register(part)
        return [name for name in _NAMES if name not in names]

    def rewrap(self) -> None:
        """Take on the wrappers that this process now has, and no others."""
        for make in self._wrappers.keys() - _makers:
            self._manager.unregister(self._wrappers.pop(make))
        for make in _makers:
            if make not in self._wrappers:
                self._wrappers[make] = wrapper = make(self)
                self._manager.register(wrapper)
        callers = {name: self._caller(name) for name in self.present}
        #: The hooks that may run beside the others.
        self.concurrent = {name for name, caller in callers.items() if _is_concurrent(caller)}
        for name, caller in callers.items():
            setattr(self, name, _fastest_route(caller))


@contextlib.contextmanager
def wrap(plugin: object) -> Iterator[None]:
    """Run `plugin`'s hook implementations around every backend's in this process, for a block.

    It applies to devices and workers that are open already, too.
    """
    check = _new_manager()
    try:
        check.register(plugin)
        check.check_pending()
    except pluggy.PluginValidationError as error:
        raise ValueError(f"{plugin!r} does not fit the hook specs: {error}") from error
    wrapper = _part_of(plugin, [n for n in dir(plugin) if check.parse_hookimpl_opts(plugin, n)])
    with wrap_each(lambda hooks: wrapper):
        yield


@contextlib.contextmanager
def wrap_each(make: Callable[[Hooks], object]) -> Iterator[None]:
    """Like `wrap`, for a plugin that must know whose hooks it wraps: `make` gives each its own."""
    with _lock:
        _makers.append(make)
        for hooks in _live:
            hooks.rewrap()
    try:
        yield
    finally:
        with _lock:
            _makers.remove(make)
            for hooks in _live:
                hooks.rewrap()


def _part_of(plugin: object, names: list[str]) -> object:
    """A new plugin with these hooks. It equals no other, as pluggy requires."""
    part = _Part()
    vars(part).update({name: getattr(plugin, name) for name in names})
    return part


class _Part:
    pass


def _new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("hal")
    manager.add_hookspecs(HookSpecs)
    return manager


def _is_concurrent(caller: pluggy.HookCaller) -> bool:
    return all(hasattr(each.function, "is_concurrent") for each in caller.get_hookimpls())


def _fastest_route(caller: pluggy.HookCaller) -> Callable[..., Any]:
    assert caller.spec is not None
    names = caller.spec.argnames
    first, *others = caller.get_hookimpls()
    # A call through pluggy costs some forty times a direct one.
    if not others and first.argnames == names:
        return first.function
    return lambda *arguments: caller(**dict(zip(names, arguments)))


def _check_complete(backend: Backend, missing: list[str]) -> None:
    required = ["hal_devices"]
    if backend.is_host:
        required = [name for name in _NAMES if name not in _OPTIONAL] + ["hal_export"]
    elif not _OPTIONAL.issubset([*missing, *_ROLES["channels"], *_ROLES["store"], *_BOARDS]):
        required.append("hal_alloc")
    if backend.kernel_forms:
        required.append("hal_kernel")
    if absent := [name for name in required if name in missing]:
        raise _faulty(backend, f"it lacks {', '.join(absent)}")
    for hook_set in HOOK_SETS:
        names = [f"hal_{name}" for name in hook_set]
        absent = [name for name in names if name in missing]
        if 0 < len(absent) < len(names):
            present = next(name for name in names if name not in absent)
            raise _faulty(backend, f"it has {present}, so it also needs {', '.join(absent)}")


def _faulty(backend: Backend, reason: str) -> BackendUnavailableError:
    cls = type(backend)
    return BackendUnavailableError(
        f"{cls.__module__}.{cls.__qualname__} does not fit the hook specs: {reason}. "
        "Update its package, or report this to its authors."
    )
