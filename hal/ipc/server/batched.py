"""The decorator that makes a method take many callers' arguments at once."""

import functools
import inspect
import math
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, overload

from hal._annotations import parameters_of
from hal._checks import check_positive, check_timeout


class Batched:
    """A batched function or method. Called directly, it runs a batch of one."""

    def __init__(self, function: Callable[..., Any], max_size: int, wait: float) -> None:
        self.function, self.max_size, self.wait = function, max_size, wait
        self.parameters = tuple(parameters_of(function))
        self._has_keyword_only = any(each.kind == each.KEYWORD_ONLY for each in self.parameters)
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> "Batched":
        if instance is None:
            return self
        bound = Batched.__new__(Batched)
        bound.__dict__ = own = self.__dict__.copy()
        own["function"], own["__self__"] = self.function.__get__(instance), instance
        own["parameters"] = self.parameters[1:]
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.parameters and self.parameters[0].name == "self" and args:  # `Base.method(self, x)`
            return self.__get__(args[0])(*args[1:], **kwargs)
        results = self.run([self.row_of(args, kwargs)])
        if inspect.iscoroutine(results):
            return self._only_result(results)
        return self.split(results, 1)[0]

    def __repr__(self) -> str:
        return f"<hal.batched {self._name}, max_size={self.max_size}, wait={self.wait:g}>"

    def row_of(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Sequence[Any]:
        """One caller's value for each parameter."""
        parameters = self.parameters
        if not parameters:
            raise TypeError(f"{self._name} is batched, so it needs a parameter to get a list in.")
        if not (kwargs or self._has_keyword_only) and len(args) == len(parameters):
            return args
        try:
            bound = inspect.Signature(parameters).bind(*args, **(kwargs or {}))
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        bound.apply_defaults()
        return [bound.arguments[parameter.name] for parameter in parameters]

    def run(self, rows: list[Sequence[Any]]) -> Any:
        args, kwargs = [], {}
        for parameter, column in zip(self.parameters, zip(*rows)):
            if parameter.kind is inspect.Parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = list(column)
            else:
                args.append(list(column))
        return self.function(*args, **kwargs)

    def split(self, results: Any, count: int) -> list[Any]:
        # Going through a dict, a table or a text would give each caller a key or a letter.
        is_whole = hasattr(results, "keys") or isinstance(results, str | bytes | set | frozenset)
        if isinstance(results, tuple) and not all(map(_is_single, results)):
            raise TypeError(
                f"{self._name} is batched, and returned a tuple that may be columns and not "
                "results. Return a list, such as list(zip(scores, labels))."
            )
        if is_whole or not isinstance(results, Iterable) or getattr(results, "ndim", 1) == 0:
            raise TypeError(
                f"{self._name} is batched, so it must return a list or an array with a result for "
                f"each call, and not a {type(results).__name__}."
            )
        if len(found := list(results)) != count:
            raise ValueError(
                f"{self._name} returned {len(found)} results for a batch of {count}. "
                "It must return one for each call, in order."
            )
        return found

    @property
    def _name(self) -> str:
        return str(getattr(self.function, "__qualname__", self.function))

    async def _only_result(self, results: Coroutine[Any, Any, Any]) -> Any:
        return self.split(await results, 1)[0]


def _is_single(value: object) -> bool:
    return not isinstance(value, list | tuple) and not getattr(value, "ndim", 0)


@overload
def batched(function: Callable[..., Any], /) -> Callable[..., Any]: ...
@overload
def batched(
    *, max_size: int = 32, wait: float = 0.002
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def batched(function: Any = None, /, *, max_size: int = 32, wait: float = 0.002) -> Any:
    """Have a served method run once for many calls, from any of its clients.

    Each caller gives single values and gets a single result. The method gets a list for each of its
    parameters, and returns a list or an array of as many results. It runs once it has `max_size`
    calls, or `wait` seconds after the first.
    """
    size, seconds = check_positive("max_size", max_size), check_timeout("wait", wait)
    if seconds == math.inf:
        raise ValueError("wait must be a number of seconds, or a last call would wait for ever.")
    if function is None:
        return functools.partial(batched, max_size=size, wait=seconds)
    if isinstance(function, staticmethod | classmethod):
        raise TypeError(f"Write @{type(function).__name__} above @hal.batched.")
    if not inspect.isfunction(function):
        raise TypeError(
            f"hal.batched decorates a function, not {function!r}. "
            "Give its options by name, as in @hal.batched(max_size=32)."
        )
    name, made = function.__qualname__, Batched(function, size, seconds)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} is a generator, which cannot be batched. Return a list.")
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in made.parameters):
        raise TypeError(f"{name} cannot be batched while it has *args or **kwargs. Name each one.")
    return made
