"""A Slang kernel's parameters, from the compiler's report on one target."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Buffer, Scalar

_Json = dict[str, Any]
_GROUPS = ("constantBuffer", "parameterBlock")


@dataclasses.dataclass(eq=False)
class Block:
    """Some uniform data: the globals, the entry point's parameters, or a constant buffer."""

    #: What the SPIR-V calls it.
    variable: str
    is_pushed: bool = False
    nbytes: int = 0
    scalars: list[Scalar] = dataclasses.field(default_factory=list)
    #: In C++ and CUDA, it also holds buffers, and points to blocks. Each comes with its offset.
    buffers: list[tuple[int, "Resource"]] = dataclasses.field(default_factory=list)
    blocks: list[tuple[int, "Block"]] = dataclasses.field(default_factory=list)


class Resource(NamedTuple):
    buffer: Buffer
    variable: str
    #: The bytes by which its length is counted.
    unit: int


class _Element(NamedTuple):
    """How a buffer's element lies in C, and how the target aligns it."""

    size: int
    alignment: int
    native_alignment: int
    dtypes: frozenset[np.dtype[Any]]


class Parameters:
    def __init__(self, report: _Json, target: str) -> None:
        self._target = target
        point = report["entryPoints"][0]
        self.entry: str = point["name"]
        x, y, z = point["threadGroupSize"]
        self.workgroup: tuple[int, int, int] = (x, y, z)
        self.globals, self.own = Block("globalParams"), Block("entryPointParams", is_pushed=True)
        self.blocks = [self.globals, self.own]
        #: Every buffer and scalar, in order of declaration.
        self.all: list[Resource | Scalar] = []
        #: Where each of the entry point's own uniform parameters is in its block.
        self.arguments: list[int] = []
        for each in report.get("parameters", []):
            self._add_variable(each, self.globals, 0, "", "")
        for each in point.get("parameters", []):
            if "semanticName" not in each and (found := _bindings(each)):
                self.arguments.append(found.get("uniform", {}).get("offset", 0))
                self._add_variable(each, self.own, 0, "", "entryPointParams.")
        self.names = tuple(
            (each.buffer if isinstance(each, Resource) else each).name for each in self.all
        )
        if repeated := {name for name in self.names if self.names.count(name) > 1}:
            raise ValueError(f"The kernel has two parameters called {repeated.pop()}. Rename one.")

    def _add_variable(self, variable: _Json, block: Block, at: int, path: str, root: str) -> None:
        name, bindings = path + variable["name"], _bindings(variable)
        if "specializationConstant" in bindings:
            raise ValueError(
                f"The specialization constant {name} must be declared in the kernel's own file, "
                "with a number's type."
            )
        uniform = bindings.get("uniform", {})
        at += uniform.get("offset", 0)
        block.nbytes = max(block.nbytes, at + uniform.get("size", 0))
        self._add(variable["type"], block, at, name, root, "pushConstantBuffer" in bindings)

    def _add(self, kind: _Json, block: Block, at: int, name: str, root: str, pushed: bool) -> None:
        # A CUDA function's own parameters lie row by row, whatever the report says of them.
        is_by_rows = self._target == "cuda" and block is self.own
        if (numbers := self._numbers(kind, is_by_rows)) is not None:
            if is_by_rows and "." in name and _is_column_major(kind):
                raise ValueError(
                    f"On CUDA, the column_major matrix {name!r} cannot be in a struct that is a "
                    "parameter of the entry point. Put the struct in a ConstantBuffer."
                )
            dtype, offsets = numbers
            flat = tuple((at + offsets).ravel().tolist())
            block.scalars.append(Scalar(name=name, dtype=dtype, shape=offsets.shape, offsets=flat))
            self.all.append(block.scalars[-1])
        elif kind["kind"] == "struct":
            for field in kind["fields"]:
                self._add_variable(field, block, at, f"{name}.", root)
        elif kind["kind"] in _GROUPS:
            self.blocks.append(inner := Block(root + name, pushed))
            block.blocks.append((at, inner))
            self._add_variable({**kind["elementVarLayout"], "name": name}, inner, 0, "", root)
        elif kind["kind"] == "array" and kind.get("uniformStride") and not _has_resource(kind):
            for index in range(kind["elementCount"]):
                start = at + index * kind["uniformStride"]
                self._add(kind["elementType"], block, start, f"{name}[{index}]", root, False)
        else:
            block.buffers.append((at, resource := self._resource(kind, name, root)))
            self.all.append(resource)

    def _numbers(self, kind: _Json, is_by_rows: bool) -> tuple[np.dtype[Any], Any] | None:
        """The dtype and the offsets of a number, a vector, a matrix or an array of those."""
        if kind["kind"] == "scalar":
            return np.dtype(kind["scalarType"]), np.array(0)
        if kind["kind"] not in ("vector", "matrix", "array"):
            return None
        if (inner := self._numbers(kind["elementType"], is_by_rows)) is None:
            return None
        dtype, offsets = inner
        step = dtype.itemsize
        if kind["kind"] == "matrix":
            way = -1 if kind["isColumnMajor"] and not is_by_rows else 1
            count, length = (kind["rowCount"], kind["columnCount"])[::way]
            width = self._padded(dtype, length)
            stored = step * np.arange(count * width).reshape(-1, width)[:, :length]
            return dtype, stored if way == 1 else stored.T
        steps = kind.get("uniformStride", step) * np.arange(kind["elementCount"])
        return dtype, np.add.outer(steps, offsets)

    def _padded(self, dtype: np.dtype[Any], count: int) -> int:
        return 4 if self._target == "cuda" and (dtype.name, count) == ("float16", 3) else count

    def _resource(self, kind: _Json, name: str, root: str) -> Resource:
        shape, access = kind.get("baseShape"), kind.get("access", "read")
        if shape not in ("structuredBuffer", "byteAddressBuffer") or access in (
            "append",
            "consume",
        ):
            what = f"{access} buffer" if shape == "structuredBuffer" else shape or kind["kind"]
            raise ValueError(
                f"The kernel's {name!r} is of the kind {what!r}, which a launch cannot bind. Use "
                "StructuredBuffer or ByteAddressBuffer, or their RW forms, one to a parameter."
            )
        is_raw = shape == "byteAddressBuffer"
        element = (
            _Element(4, 4, 4, frozenset()) if is_raw else self._element(kind["resultType"], name)
        )
        if element.size % element.native_alignment:
            raise _unlike(name)
        buffer = Buffer(
            binding=0,
            name=name,
            writable=access != "read",
            dtype=next(iter(element.dtypes)) if len(element.dtypes) == 1 else None,
            stride=element.size,
            alignment=element.native_alignment,
            aliases=(name.rpartition(".")[2],),
        )
        return Resource(buffer, root + name, 1 if is_raw else element.size)

    def _element(self, kind: _Json, name: str) -> _Element:
        """Its layout must be C's, with each number aligned to its own size, on every target."""
        if kind["kind"] == "scalar" and kind["scalarType"] != "bool":
            size = (dtype := np.dtype(kind["scalarType"])).itemsize
            return _Element(size, size, size, frozenset([dtype]))
        if kind["kind"] in ("vector", "matrix", "array"):
            inner = self._element(kind["elementType"], name)
            count = kind.get("elementCount") or kind.get("columnCount", 0)
            native = inner.native_alignment
            if self._target == "cuda" and kind["kind"] != "array":
                if self._padded(next(iter(inner.dtypes)), count) != count:
                    raise _unlike(name)
                native = min(inner.size * count, 16) if count in (2, 4) else native
            size = inner.size * count * kind.get("rowCount", 1)
            return _Element(size, inner.alignment, native, inner.dtypes)
        if kind["kind"] != "struct" or not kind["fields"]:
            held = kind.get("scalarType", kind["kind"])
            raise ValueError(
                f"The elements of the kernel's {name!r} hold a {held}, whose size differs between "
                "devices. Use numbers, such as uint for a bool."
            )
        end, fields = 0, [self._element(each["type"], name) for each in kind["fields"]]
        for field, each in zip(fields, kind["fields"]):
            if (start := end + -end % field.alignment) != _bindings(each)["uniform"]["offset"]:
                raise _unlike(name)
            end = start + field.size
        alignment = max(field.alignment for field in fields)
        native = max(field.native_alignment for field in fields)
        dtypes = frozenset().union(*(field.dtypes for field in fields))
        return _Element(end + -end % alignment, alignment, native, dtypes)


def _bindings(variable: _Json) -> dict[str, _Json]:
    listed = variable.get("bindings") or filter(None, [variable.get("binding")])
    return {each["kind"]: each for each in listed}


def _is_column_major(kind: _Json) -> bool:
    if kind["kind"] == "array":
        return _is_column_major(kind["elementType"])
    return bool(kind.get("isColumnMajor"))


def _has_resource(kind: _Json) -> bool:
    inner = [each["type"] for each in kind.get("fields", [])] or filter(
        None, [kind.get("elementType")]
    )
    is_plain = kind["kind"] in ("scalar", "vector", "matrix", "array", "struct")
    return not is_plain or any(map(_has_resource, inner))


def _unlike(name: str) -> ValueError:
    return ValueError(
        f"The elements of the kernel's {name!r} would not lie here as they do in C and NumPy, "
        "since CUDA aligns a vector of 2 or 4 to its size, and pads a half3. Put such vectors "
        "first in the struct, and pad it to a multiple of their size."
    )
