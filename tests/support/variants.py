"""The backends, and the ways of setting them up, that the device tests run on."""

import contextlib
import logging
import shutil
from typing import NamedTuple

import pytest

import hal


class Variant(NamedTuple):
    marks: tuple = ()
    #: The conformance suite's capabilities that it does not have.
    lacks: tuple = ()


_SIMULATED, _VULKAN = (pytest.mark.simulated,), (pytest.mark.vulkan,)
_NOT_SIMULATED, _NOT_VULKAN = ("borrow", "events", "export", "timing"), ("borrow", "events")
_ISOLATED, _NOT_ISOLATED = pytest.mark.isolated, ("borrow", "dlpack", "events", "register")
VARIANTS = {
    "shm": Variant((), ("events",)),
    "simulated": Variant(_SIMULATED, _NOT_SIMULATED),
    "simulated-plain": Variant(_SIMULATED, (*_NOT_SIMULATED, "dlpack")),
    "vulkan": Variant(_VULKAN, _NOT_VULKAN),
    "vulkan-staged": Variant((*_VULKAN, pytest.mark.staged), _NOT_VULKAN),
    "vulkan-noncoherent": Variant((*_VULKAN, pytest.mark.noncoherent), (*_NOT_VULKAN, "dlpack")),
    "cuda-sim": Variant((pytest.mark.cupy,)),
    "shm-isolated": Variant((_ISOLATED,), _NOT_ISOLATED),
    "vulkan-isolated": Variant((*_VULKAN, _ISOLATED), _NOT_ISOLATED),
    "cuda-sim-isolated": Variant((pytest.mark.cupy, _ISOLATED), _NOT_ISOLATED),
    "cuda": Variant((pytest.mark.cuda,)),
    "cuda-isolated": Variant((pytest.mark.cuda, _ISOLATED), _NOT_ISOLATED),
}


def prepare(request, variant):
    """Set a variant up for the length of a test, and return the name that opens it."""
    if variant.endswith("-isolated"):
        name = prepare(request, variant.removesuffix("-isolated"))
        request.getfixturevalue("monkeypatch").setenv("HAL_ISOLATED", "1")
        return name
    if variant == "simulated":
        request.getfixturevalue("install_backend")("lazy", "support.lazy_backend:LazyBackend")
        return "lazy"
    if variant == "simulated-plain":
        request.getfixturevalue("install_backend")("plain", "support.lazy_backend:PlainBackend")
        return "plain:1"
    if variant.startswith("vulkan"):
        _prepare_vulkan(request, variant)
    if variant == "cuda-sim":
        request.getfixturevalue("machine")
    if variant == "cuda":
        _skip_without("cuda")
    return variant.partition("-")[0]


def _skip_without(backend):
    if not any(info.backend == backend for info in hal.devices()):
        try:
            hal.open(backend)
        except hal.BackendUnavailableError as error:
            pytest.skip(str(error))


def _prepare_vulkan(request, variant):
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setenv("HAL_VULKAN_VALIDATION", "1")
    monkeypatch.setenv("HAL_VULKAN_STAGING", str(int(variant != "vulkan")))
    _skip_without("vulkan")
    if not (shutil.which("glslangValidator") and shutil.which("spirv-val")):
        pytest.skip("glslang or spirv-val is not installed")
    if variant == "vulkan-noncoherent":
        monkeypatch.setattr("plughal_vulkan.memory.COHERENT", 0)  # so no mapping counts as that
    watch = contextlib.ExitStack()
    messages = watch.enter_context(validation_messages())

    def check():
        watch.close()
        assert not messages, "\n\n".join(messages)

    request.addfinalizer(check)


@contextlib.contextmanager
def validation_messages():
    """Take the validation layer's messages, away from any outer block."""
    messages = []
    logger = logging.getLogger("hal.vulkan")

    def take(record):
        messages.append(record.getMessage())
        return False

    logger.filters.insert(0, take)
    try:
        yield messages
    finally:
        logger.filters.remove(take)


def parameters(names):
    return [pytest.param(name, marks=VARIANTS[name].marks) for name in names]


#: Narrows the `carry` fixture to the paths that take no pickles.
without_pickles = pytest.mark.parametrize(
    "carry", [*parameters(VARIANTS), "bundle", "record", "server"], indirect=True
)
