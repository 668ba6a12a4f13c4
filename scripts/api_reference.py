"""Write docs/api.md from the public names' signatures and docstrings."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hal
import hal.plugin
import hal.testing

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
_MODULES = hal, hal.plugin, hal.testing
#: The other classes' constructors take the core's private objects.
_MADE_BY_USERS = {
    *("BundleReader", "BundleWriter", "OnnxModel", "Server", "TensorSpec"),
    *("Descriptor", "Memory", "TokenFormat"),
}


def reference() -> str:
    parts = ["# API reference", "`python scripts/api_reference.py` writes this from the source."]
    seen = set()
    for module in _MODULES:
        parts += f"## {module.__name__}", inspect.getdoc(module) or ""
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            if _is_ours(value) and value not in seen:
                seen.add(value)
                parts += _entry(f"{module.__name__}.{name}", value)
    return "\n\n".join(filter(None, parts)) + "\n"


def _is_ours(value: Any) -> bool:
    is_defined = inspect.isfunction(value) or type(value).__name__ in ("type", "ABCMeta")
    return is_defined and value.__module__.startswith("hal.")


def _node_of(value: Any) -> Any:
    """From the source, whose annotations read the same on every version of Python."""
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _entry(title: str, value: Any) -> Iterator[str]:
    node = _node_of(value)
    yield f"### {title}"
    if not inspect.isclass(value):
        yield f"`{_signature(node.name, node)}`"
    elif issubclass(value, Exception):
        yield f"A kind of {' and '.join(f'`{base.__name__}`' for base in value.__bases__)}."
    yield ast.get_docstring(node) or ""
    if inspect.isclass(value) and not issubclass(value, Exception):
        owners = [owner for owner in reversed(value.__mro__) if _is_ours(owner)]
        members = {name: text for owner in owners for name, text in _members(owner)}
        yield "\n".join(members.values())


def _members(owner: type) -> Iterator[tuple[str, str]]:
    lines = inspect.getsource(owner).splitlines()
    for node in _node_of(owner).body:
        if isinstance(node, ast.FunctionDef):
            name, text = node.name, ast.get_docstring(node) or ""
            decorators = list(map(ast.unparse, node.decorator_list))
            if name == "__init__" and owner.__name__ in _MADE_BY_USERS:
                heading = _signature(owner.__name__, node).removesuffix(" -> None")
            elif (name[0] == "_" and name != "__call__") or f"{name}.setter" in decorators:
                continue
            elif "property" in decorators:
                heading = f"{name}: {_annotation(node.returns)}"
            else:
                heading = _signature(name, node)
        elif isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target))[0] != "_":
            heading, text, above = f"{name}: {_annotation(node.annotation)}", "", node.lineno - 2
            while (comment := lines[above].strip()).startswith("#:"):
                text, above = f"{comment[2:]} {text}", above - 1
        else:
            continue
        yield name, f"- `{heading}`{'<br>' if text else ''}{' '.join(text.split())}"


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    arguments = arguments.replace("=", " = ")
    return f"{name}({arguments.removeprefix('/, ')}) -> {_annotation(node.returns)}"


def _annotation(node: Any) -> str:
    return ast.unparse(node).strip("'")


if __name__ == "__main__":
    PAGE.write_text(reference())
