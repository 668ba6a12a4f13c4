"""Choosing which of a kernel's forms a device runs, and making a program of it."""

import dataclasses
import functools
import inspect
import itertools
import logging
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from hal._annotations import parameters_of
from hal.engine.memory import Engine
from hal.errors import BackendUnavailableError
from hal.kernels import constants, patching, sources, tools
from hal.kernels.reflection import EntryError, reflect
from hal.plugin import Interface, Program, Source
from hal.plugin.cache import is_mentioned

_log = logging.getLogger("hal.kernels")
_KEYWORDS = [
    "python",
    "spirv",
    "glsl",
    "slang",
    "cuda",
    "entry",
    "constants",
    "defines",
    "include",
    "order",
]
#: Other shading languages. They are not taken for misspellings of "glsl".
_LANGUAGES = "hlsl", "msl", "wgsl"
#: From `warnings.warn` here to the caller of `Device.kernel`.
_USERS_FRAME = 4


class Choice(NamedTuple):
    program: Program
    #: What the form that it was made from is called, which `Kernel.form` gives.
    form: str
    #: The interface of a form that the backend does not run, to check launches by if `program` has
    #: none.
    other: Interface | None = None
    #: For Slang, the names of its parameters, in the order in which a launch gives them.
    declared: tuple[str, ...] | None = None


class Forms:
    """The arguments of `Device.kernel`, checked."""

    def __init__(
        self, forms: dict[str, Any], entry: Any, given: Any, defines: Any, include: Any
    ) -> None:
        self._forms = {form: code for form, code in forms.items() if code is not None}
        self._entry, self._defines, self._include = entry, defines, include
        self._constants = constants.as_given(given)
        self._warnings: list[str] = []
        names = entry.values() if isinstance(entry, Mapping) else [entry]
        if not all(isinstance(name, str | None) for name in names):
            raise TypeError(
                f"entry must be a function's name, or one for each form, not {entry!r}."
            )
        for form in entry if isinstance(entry, Mapping) else ():
            if form not in self._forms:
                raise ValueError(f"entry names the form {form!r}, which the kernel does not have.")
        function = self._forms.get("python", print)
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"python must be a plain function, not {function!r}.")
        if "glsl" in self._forms:
            self._glsl = self._source("glsl", "kernel.comp")

    def choose(self, engine: Engine) -> Choice:
        try:
            return self._choose(engine)
        finally:
            for message in self._warnings:
                warnings.warn(message, stacklevel=_USERS_FRAME)

    def _choose(self, engine: Engine) -> Choice:
        backend, given = engine.hooks.owner, self._forms
        accepted = backend.kernel_forms
        for form in given.keys() - {*_KEYWORDS, *accepted, *_LANGUAGES}:
            if near := constants.nearest(form, [*_KEYWORDS, *accepted]):
                self._warnings.append(f"{form}= is taken for another backend's form.{near}")
        target = "spirv" if "spirv" in accepted else backend.slang_target
        has_slang = "slang" in given and "slang" not in accepted and target is not None
        spirv = self._spirv("spirv", sources.bytes_of(given["spirv"])) if "spirv" in given else None
        other = None if spirv is None else spirv[1]
        for form in accepted:
            if form == "spirv" and (spirv or "glsl" in given):
                code, interface = spirv or self._spirv("glsl", tools.compile_glsl(self._glsl))
                return Choice(self._spirv_program(engine, code, interface), form)
            if form == "python" and form in given and not has_slang:
                return Choice(self._python(), form, other)
            if form != "python" and form in given:
                return Choice(self._own(form, engine), form, other)
        if has_slang:
            assert target is not None
            return self._slang(engine, target)
        if not (accepted or target):
            raise ValueError(f"The backend of {engine.info.id} runs no kernels. Open another.")
        needed = [*accepted, *["glsl"] * ("spirv" in accepted), *["slang"] * (target is not None)]
        raise ValueError(
            f"{engine.info.id} needs a kernel given as {' or '.join(f'{f}=' for f in needed)}, but "
            f"this one has {', '.join(f'{f}=' for f in given) or 'no form at all'}. Add that form."
        )

    def fallback(self, engine: Engine, error: Exception) -> Choice:
        """The Python form, for a Slang kernel that `error` says cannot be had here."""
        if "python" not in self._forms or "python" not in engine.hooks.owner.kernel_forms:
            raise error
        _log.info("Using the Python form of a kernel. %s", error)
        try:
            _, interface, declared = self._compile_slang("spirv")  # so that launches are checked
        except BackendUnavailableError:
            return Choice(self._python(), "python")
        return Choice(self._python(), "python", interface, declared)

    def _source(self, form: str, name: str) -> Source:
        return sources.source_of(form, self._forms[form], name, self._include, self._defines)

    def _entry_of(self, form: str) -> str | None:
        entry: str | None = (
            self._entry.get(form) if isinstance(self._entry, Mapping) else self._entry
        )
        return entry

    def _is_shared_entry(self, form: str) -> bool:
        """Might the one name that was given be meant for another form?"""
        return isinstance(self._entry, str) and bool(self._forms.keys() - {form, "python", "glsl"})

    def _spirv(self, form: str, code: bytes) -> tuple[bytes, Interface]:
        code, entry = patching.specialized(code, self._constants), self._entry_of(form)
        try:
            interface = reflect(code, entry)
        except EntryError:
            if form == "spirv" and not self._is_shared_entry(form):
                raise
            interface = reflect(code, None)
            if not self._is_shared_entry(form):
                self._warnings.append(f"entry={entry!r} is ignored: GLSL's entry point is main.")
        by_id = sorted(interface.constants, key=lambda each: (each.id, each.name is None))
        for _, group in itertools.groupby(by_id, lambda each: each.id):
            same = list(group)
            if len(values := {each.value or 0 for each in same}) > 1:
                self._warnings.append(
                    f"The constant {constants.label(same[0])} is declared with the defaults "
                    f"{sorted(values)}, which disagree. Give it one value with constants=."
                )
        return code, interface

    def _spirv_program(self, engine: Engine, code: bytes, interface: Interface) -> Program:
        if "uniform_blocks" not in engine.limits.features:
            for buffer in interface.buffers:
                if buffer.is_uniform:
                    raise ValueError(
                        f"The kernel's {buffer.name!r}, at {buffer.origin}, is a uniform block, "
                        f"which {engine.info.id} cannot bind. Use push constants."
                    )
        tools.validate(code := patching.portable(code), interface.version)
        entry = self._entry and interface.entry
        return Program(form="spirv", code=code, entry=entry or None, interface=interface)

    def _python(self) -> Program:
        function = self._forms["python"]
        if self._constants:
            wanted = _keyword_only(function)
            named = {name: value for name, value in self._constants.items() if name in wanted}
            if len(self._forms) == 1 and (rest := self._constants.keys() - named):
                raise ValueError(
                    f"The function has no keyword-only parameter for the constant {rest.pop()!r}."
                )
            function = functools.partial(function, **named)
        return Program(form="python", code=function, entry=self._entry_of("python"))

    def _own(self, form: str, engine: Engine) -> Program:
        entry = self._entry_of(form)
        if not engine.hooks.owner.preprocesses:
            if self._constants or self._defines or self._include:
                raise ValueError(
                    f"{engine.info.id} takes no constants=, defines= or include= with {form}=."
                )
            return Program(form=form, code=self._forms[form], entry=entry)
        source = self._source(form, "kernel")
        macros = []
        for key, value in self._constants.items():
            name = key if isinstance(key, str) else f"HAL_CONSTANT_{key}"
            if len(self._forms) == 1 and name != "HAL_BLOCK" and not is_mentioned(name, source):
                raise ValueError(f"The constant {key!r} is the macro {name}, which is never used.")
            macros.append((name, constants.literal(value)))
        source = dataclasses.replace(source, macros=(*source.macros, *macros))
        return Program(form=form, code=source.text, entry=entry, source=source)

    def _compile_slang(self, target: str) -> tuple[Any, Interface, tuple[str, ...]]:
        from hal.kernels import slang

        source, entry = self._source("slang", "kernel.slang"), self._entry_of("slang")
        return slang.build(source, target, entry, self._is_shared_entry("slang"), self._constants)

    def _slang(self, engine: Engine, target: str) -> Choice:
        from hal.kernels.slang import TargetError

        try:
            code, interface, declared = self._compile_slang(target)
        except (BackendUnavailableError, TargetError) as error:
            return self.fallback(engine, error)
        if target == "spirv":
            program = self._spirv_program(engine, code, interface)
        else:
            program = Program(form="slang", code=code, interface=interface)
        return Choice(program, "slang", None, declared)


def _keyword_only(function: Any) -> list[str]:
    try:
        parameters = parameters_of(function)
    except ValueError:  # as some built-in functions have none
        return []
    return [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
