"""No test is left out of every environment."""

import pytest

from support.matrix import COLLECTED, commands_of, without_environment
from support.processes import TESTS
from support.variants import VARIANTS

# Only an environment that has the frameworks can collect their tests.
pytestmark = [pytest.mark.torch, pytest.mark.jax, pytest.mark.dask]
pytest.importorskip("tox")


@pytest.fixture(scope="module")
def collected(pytestconfig):
    if pytestconfig.args != ["tests"] and pytestconfig.args != [str(TESTS)]:
        pytest.skip("only a part of the tests was collected")
    found = pytestconfig.stash[COLLECTED]
    assert {"torch", "jax", "dask", "onnx", "soak"} <= set().union(*found)
    return found


@pytest.fixture(scope="module")
def everything():
    return commands_of("-m", "all")


def test_every_test_runs_in_some_environment(collected, everything):
    assert without_environment(collected, everything) == []


def test_a_test_that_no_environment_selects_is_noticed(everything):
    collected = {frozenset({"sanitized"}): "orphan", frozenset(): "ok"}
    assert without_environment(collected, everything) == ["orphan"]


def test_environments_select_by_markers_alone(everything):
    selecting = [words for words in everything if "-m" in words]
    assert selecting
    for words in selecting:
        assert not [word for word in words if word.startswith(("-k", "--ignore", "tests"))]


def test_every_backend_and_mode_gets_its_hazard_tests_by_default(collected):
    hazards = {
        markers: test
        for markers, test in collected.items()
        if "hazards" in markers and not markers & {"cuda", "soak"}
    }
    assert without_environment(hazards, commands_of()) == []
    for name, variant in VARIANTS.items():
        own = {mark.name for mark in variant.marks}
        assert "cuda" in own or any(own <= markers for markers in hazards), name
