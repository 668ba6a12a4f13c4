"""Objects that are neither containers nor arrays: by pickle, or as they were registered."""

import collections
import datetime
import fractions
import os
import pathlib
import threading
import time
import types

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import hal
from hal.cli.main import main
from hal.testing.comparing import assert_same
from hal.tree import kinds
from hal.tree.mappings import mapping_of
from support.forging import store
from support.objects import Box, Colour, Graph, Labelled, Output, register_graph
from support.processes import TESTS, run_python
from support.service import Service

pytestmark = [pytest.mark.quick, pytest.mark.core]
GRID = np.arange(6.0).reshape(2, 3)
OBJECTS = [
    Colour.RED,
    pathlib.Path("a/b"),
    {1, 2},
    bytearray(b"ab" * 1000),
    datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
    fractions.Fraction(1, 3),
    range(3),
    time.gmtime(0),
    Image.new("RGB", (30, 20), "red"),
    len,
    Box,
]


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    kinds.registered.clear()
    kinds.kept_whole.clear()


@pytest.fixture(params=["worker", "server", "bundle"])
def trusting(request):
    """Send a tree along a path that takes pickles."""
    if request.param == "worker":
        yield request.getfixturevalue("shared_worker").proxy.echo
    elif request.param == "server":
        with (
            hal.Server(Service(), "trusting", allow_pickle=True).start(),
            hal.connect("trusting", allow_pickle=True) as client,
        ):
            yield client.proxy.echo
    else:

        def through_bundle(tree):
            with hal.publish("carried", tree, allow_pickle=True):
                return hal.attach("carried", allow_pickle=True)

        yield through_bundle


def test_objects_arrive_equal_and_of_their_own_types(trusting):
    arrived = trusting({"objects": OBJECTS})["objects"]
    assert arrived == OBJECTS
    assert list(map(type, arrived)) == list(map(type, OBJECTS))
    assert arrived[7].tm_zone == OBJECTS[7].tm_zone


def test_arrays_that_hold_more_than_numbers_arrive_whole(trusting):
    strings = np.array(["a", "bc"], np.dtypes.StringDType())
    masked, things = np.ma.masked_array([1, 2], [0, 1]), np.array([None, {1}], object)
    rows = trusting([{"x": GRID}, {"x": things}, {"x": strings}, {"x": masked}])
    assert [row["x"].tolist() for row in rows[1:]] == [[None, {1}], ["a", "bc"], [1, None]]
    assert rows[2]["x"].dtype == strings.dtype


def test_the_arrays_in_an_object_keep_their_order_and_their_ties(trusting):
    noted = np.zeros(2, np.dtype("f4", metadata={"unit": "m"}))
    box, beside = trusting([Box([GRID, GRID, GRID.T, GRID[:, ::2], noted]), GRID])
    first, second, turned, strided, noted = box.content
    assert first is second is beside
    assert_same([first, turned, strided], [GRID, GRID.T, GRID[:, ::2]])
    assert turned.flags.f_contiguous
    assert noted.dtype.metadata == {"unit": "m"}


def test_a_large_array_in_an_object_is_not_copied_out_of_shared_memory(trusting):
    content = trusting(Box(np.ones(1 << 18))).content
    assert content.sum() == 1 << 18
    assert mapping_of(content) is not None


def test_references_in_an_object_stay_references(shared_worker):
    shared = hal.shared_array(4, "i4")
    with hal.open("shm") as device:
        box = Box([shared, tensor := device.zeros(2, "i4")])
        shared_worker.call("evaluate", "[each.fill(7) for each in x.content]", box)
        assert (shared.tolist(), tensor.numpy().tolist()) == ([7] * 4, [7] * 2)


def test_any_hashable_keys_need_no_pickle(carry):
    for kind in (dict, collections.OrderedDict):
        tree = kind([((1, "a"), GRID), (None, 1), (2.5, {True: GRID[0]}), (b"k", []), ("s", 2)])
        arrived = carry(tree)
        assert type(arrived) is kind
        assert_same(list(arrived.items())[:2], list(tree.items())[:2])
        assert (list(arrived), list(arrived[2.5])) == (list(tree), [True])


def test_a_dataclass_that_is_also_a_dict_keeps_its_class(carry):
    arrived = carry(Output(GRID))
    assert (type(arrived), list(arrived), arrived.loss) == (Output, ["logits"], None)
    assert arrived.logits is arrived["logits"]
    assert_same(arrived.logits, GRID)


def test_such_a_dataclass_and_a_dict_can_stand_for_each_other_in_out():
    with hal.open("shm") as device:
        out = {"logits": np.empty_like(GRID)}
        device.get(device.put(Output(GRID)), out=out)
    assert_same(out["logits"], GRID)


def test_a_struct_sequence_keeps_its_names(carry):
    arrived = carry(os.terminal_size((80, 24)))
    assert (type(arrived), arrived.columns) == (os.terminal_size, 80)


def test_a_registered_class_needs_no_pickle(carry):
    register_graph()
    (graph,) = carry([Graph(GRID, "roads")])
    assert (type(graph), graph.name) == (Graph, "roads")
    assert_same(graph.edges, GRID)


def test_a_reader_that_has_not_registered_a_class_is_told_to():
    register_graph()
    with hal.publish("graph", Graph(GRID, "roads")):
        kinds.registered.clear()
        with pytest.raises(hal.HalError, match=r"objects\.Graph .* Call hal\.register"):
            hal.attach("graph")


def test_a_class_can_be_registered_to_go_by_pickle(shared_worker):
    (labelled := Labelled(x=GRID)).label = "kept"
    assert type(shared_worker.call("echo", labelled)) is dict
    hal.register(Labelled)
    assert shared_worker.call("evaluate", "x.label", labelled) == "kept"
    with pytest.raises(TypeError, match=r"registered to go by pickle.*allow_pickle=True"):
        hal.publish("refused", labelled)


@pytest.mark.parametrize(
    "arguments", [(1,), (dict,), (np.ndarray,), (hal.Tensor,), (Box, vars), (Box, 1, 2)], ids=str
)
def test_what_cannot_be_registered_is_refused(arguments):
    with pytest.raises(TypeError, match="register"):
        hal.register(*arguments)


def test_what_cannot_be_pickled_is_refused_by_its_path_before_the_call(spawn):
    worker = spawn()
    with pytest.raises(TypeError, match=r"arguments\[0\]\['a'\]\[1\] is a .*Box.*lock"):
        worker.call("keep", {"a": [1, Box(threading.Lock())]})
    with pytest.raises(TypeError, match=r"result\[0\] is a builtins\.generator"):
        worker.call("evaluate", "[(each for each in ())]")
    assert worker.call("all_kept") == []


def test_what_cannot_be_unpickled_fails_only_its_call(shared_worker):
    class Bomb:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(hal.HalError, match="could not be unpickled: ValueError"):
        shared_worker.call("echo", Bomb())
    assert shared_worker.call("echo", 1) == 1


class Witness:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(("writer", "reader"), [(False, False), (False, True), (True, False)])
def test_a_pickle_needs_the_leave_of_both_sides(tmp_path, writer, reader):
    witness = Witness(tmp_path / "loaded")
    error, words = hal.HalError if writer else TypeError, "allow_pickle=True"
    with pytest.raises(error, match=words), hal.publish("bundle", [witness], allow_pickle=writer):
        hal.attach("bundle", allow_pickle=reader)
    for server_may, client_may, call in (
        (reader, writer, ("echo", witness)),
        (writer, reader, ("all_kept",)),
    ):
        (service := Service()).keep(witness)
        with (
            hal.Server(service, "server", allow_pickle=server_may).start(),
            hal.connect("server", allow_pickle=client_may) as client,
        ):
            with pytest.raises(error, match=words):
                client.call(*call)
            assert client.call("echo", 1) == 1
    assert not witness.path.exists()


def test_a_part_of_a_bundle_is_found_beside_objects_and_odd_keys():
    tree = {"odd": {(1, 2): 0, "x": GRID}, "box": Box(GRID), "rows": list(np.eye(1100, 2))}
    with hal.publish("parts", tree, allow_pickle=True) as bundle:
        assert_same(bundle.attach(key=("odd", "x"), allow_pickle=True), GRID)
        assert_same(bundle.attach(key="box", allow_pickle=True).content, GRID)
        with pytest.raises(hal.NotFoundError, match="is one Box"):
            bundle.attach(key=("box", "arrays", 0), allow_pickle=True)


def golden_tree():
    return {
        "object": types.SimpleNamespace(turned=GRID.T, tags={"a"}),
        "pairs": {(1, 2): GRID, None: collections.OrderedDict({0.5: 1})},
        "graph": Graph(GRID[0], "roads"),
        "output": Output(GRID[1]),
    }


def test_the_golden_file_of_version_3_opens_whole(shm_folder):
    register_graph()
    store(shm_folder, data := (TESTS / "golden/version-3.bundle").read_bytes())
    tree = hal.attach("stored", allow_pickle=True)
    assert (data[8], tree["object"].tags, tree["pairs"][None]) == (3, {"a"}, {0.5: 1})
    arrays = tree["object"].turned, tree["pairs"][1, 2], tree["graph"].edges, tree["output"].logits
    assert_same(arrays, (GRID.T, GRID, GRID[0], GRID[1]))


def test_only_a_tree_that_needs_version_3_is_written_in_it(shm_folder):
    register_graph()
    for tree, version in ((golden_tree(), 3), ({"x": GRID}, 1)):
        with hal.publish("bundle", tree, allow_pickle=True):
            assert (shm_folder / "bundle.bundle").read_bytes()[8] == version


def test_a_scripts_objects_go_by_value_and_leave_its_classes_and_globals_alone():
    run_python("""
        import enum
        scale, calls = 2, 0

        class Mode(enum.Enum):
            FAST = 1

        class Job:
            made = 0

            def __init__(self, value):
                Job.made += 1
                self.value, self.mode = value, Mode.FAST

            def run(self):
                return self.value * scale, calls

        class Runner:
            def run(self, job):
                global calls
                calls += 1
                Job(0), Job(0)
                return job.run(), job

        with hal.spawn(Runner) as worker:
            method = Job.run
            for count in (1, 2):
                result, job = worker.call("run", Job(5))
                assert result == (10, count) and type(job) is Job and job.mode is Mode.FAST
            scale = 3
            assert worker.call("run", Job(5))[0] == (15, 3)
        assert (Job.made, calls) == (3, 0) and Job.run is method
    """)


def test_odd_keys_are_matched_by_key_in_out():
    with hal.open("shm") as device:
        tensors = device.put({(0, 0): np.zeros(2), (0, 1): np.ones(2)})
        out = device.get(tensors, out={(0, 1): np.empty(2), (0, 0): np.empty(2)})
        assert (out[0, 0].sum(), out[0, 1].sum()) == (0, 2)
        with pytest.raises(ValueError, match=r"lacks the key \(0, 0\)"):
            device.get(tensors, out={(0, 1): np.empty(2), (9, 9): np.empty(2)})


def test_forks_of_a_client_do_not_get_each_others_functions():
    with hal.Server(Service(), "server", allow_pickle=True).start():
        run_python("""
            import warnings
            warnings.simplefilter("ignore")
            hal.connect("server", allow_pickle=True).call("echo", {1})
            for function in (lambda n: n + n, lambda n: n * n):
                if (pid := os.fork()) == 0:
                    client = hal.connect("server", allow_pickle=True)
                    os._exit(client.call("evaluate", "x(10)", function) != function(10))
                assert os.waitpid(pid, 0)[1] == 0
        """)


def test_the_command_line_says_what_it_cannot_do_with_objects(tmp_path):
    runner = CliRunner()
    with hal.publish("objects", [{1}], allow_pickle=True), hal.publish("keys", {(1, 2): GRID}):
        assert "not shown" in runner.invoke(main, ["show", "objects"]).output
        assert "(1, 2)" in runner.invoke(main, ["show", "keys"]).output
        saved = runner.invoke(main, ["save", "objects", str(tmp_path / "out.npz")])
        assert (saved.exit_code, "holds objects" in saved.output) == (1, True)
