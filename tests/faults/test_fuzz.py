"""Bad bytes give a typed error: never a crash, a hang or a huge allocation."""

import collections
import contextlib
import fcntl
import json
import os
import random
import struct
import threading

import numpy as np
import pytest

import hal
from hal import config
from hal._facade import inner_of
from hal.ipc.wire.exceptions import describe_exception, rebuild_exception
from hal.ipc.wire.signals import CALL, CALL_ON, ERROR, RESULT, WITHDRAWN
from hal.plugin import Descriptor, Export
from hal.plugin.discovery import host_hooks
from hal.tree.mappings import mapping_of
from hal.tree.messages import describer, pack
from plughal_shm import system
from support import fuzzing
from support.forging import forge, store
from support.fuzzing import ForgingLink, damage_bytes, damage_json, in_little_memory, send_forged
from support.processes import TESTS
from support.trees import Layer, Point
from support.variants import parameters, prepare

pytestmark = pytest.mark.core
GOLDEN = (TESTS / "golden/version-1.bundle").read_bytes()


def read_all(tree):
    """Touch the ends of every array, so that one outside its memory crashes now."""
    if isinstance(tree, hal.Tensor):
        tree = np.empty(0) if tree.kind == "storage" else tree.numpy()
    if isinstance(tree, np.ndarray):
        for corner in ((0,), (-1,)) if tree.size else ():
            tree[(*corner * tree.ndim, ...)].tobytes()
    elif isinstance(tree, dict | list | tuple):
        for child in tree.values() if isinstance(tree, dict) else tree:
            read_all(child)


@fuzzing.rounds(3000)
@pytest.mark.fuzz
def test_a_damaged_bundle_is_read_or_refused(shm_folder, rounds):
    ends = np.cumsum([64, *struct.unpack_from("<4Q", GOLDEN, 16)])
    arrays, outline, layout, values = (GOLDEN[a:b] for a, b in zip(ends, ends[1:]))  # noqa: RUF007
    chance, outcomes = random.Random(0), collections.Counter()
    forgeries = [
        lambda: damage_bytes(GOLDEN[:64], chance) + GOLDEN[64:],
        lambda: forge(damage_json(outline, chance), layout, arrays, values),
        lambda: forge(outline, damage_json(layout, chance), arrays, values),
        lambda: forge({"tree": "a"}, damage_json(b'[[["<f4",[0,3]]],[0],[1]]', chance)),
        lambda: forge(outline, layout, arrays, damage_bytes(values, chance)),
    ]

    def fuzz():
        for _ in fuzzing.each_round(rounds):
            store(shm_folder, chance.choice(forgeries)())
            try:
                read_all(hal.attach("stored"))
                outcomes["read"] += 1
            except hal.CorruptDataError:
                outcomes["refused"] += 1
        assert outcomes["refused"] > outcomes["read"] > rounds // 100

    in_little_memory(fuzz)


def typical_trees():
    shared, device = hal.shared_array((4, 4), "f4"), hal.open("shm")
    hal.publish("weights", np.arange(8))
    plain = {"x": np.ones((2, 3)), "p": Point(Layer(np.zeros(0)), "text"), 7: [np.float32(1), 2]}
    referred = [shared.T[::-1], hal.attach("weights"), device.put(np.arange(4)), 5]
    return [np.empty((0, 3)), np.ones(20_000), plain, referred, referred]


class Reader:
    def read(self, *trees, **more):
        read_all([trees, more])
        return len(trees)


@fuzzing.rounds(1500)
@pytest.mark.fuzz
def test_a_damaged_request_harms_only_its_call_or_its_client(rounds, caplog):
    chance, outcomes, hooks = random.Random(0), collections.Counter(), host_hooks()

    def outcome_of(link, tree):
        kind = chance.choice((CALL,) * 9 + (CALL_ON,))
        references = send_forged(link, kind, 0, b"read", (tree,), chance)
        try:
            reply = link.receive(30)
        except hal.ClosedError:
            return "dropped"
        finally:
            del references
        if reply.kind == ERROR and reply.tree["own"]:
            assert isinstance(rebuild_exception(reply.tree), hal.HalError), reply.tree
        return "read" if reply.kind == RESULT else "refused"

    def fuzz():
        trees = typical_trees()
        with hal.Server(Reader(), "reader").start() as server, hal.connect("reader") as other:
            for _ in fuzzing.each_round(rounds):
                link = ForgingLink(
                    hooks, hooks.hal_connect(inner_of(server).door.address), is_server=False
                )
                with contextlib.closing(link):
                    outcomes[outcome_of(link, chance.choice(trees))] += 1
                assert other.call("read", 1, 2) == 2
        assert min(outcomes[each] for each in ("read", "refused", "dropped")) > rounds // 100

    in_little_memory(fuzz)


@fuzzing.rounds(600)
@pytest.mark.fuzz
def test_a_damaged_reply_is_read_or_refused(rounds):
    chance, outcomes, hooks = random.Random(0), collections.Counter(), host_hooks()
    report = json.loads(json.dumps(describe_exception(ExceptionGroup("all", [OSError(2, "no")]))))

    def reply(listener, trees):
        while (channel := hooks.hal_accept(listener, None, 30)) is None:
            pass
        with contextlib.closing(ForgingLink(hooks, channel, is_server=True)) as link:
            number = link.receive(30).number
            if chance.random() < 0.3:
                packed = pack(fuzzing.damage_document(report, chance), "error")
                link.send(ERROR, number, b"", link.write(packed, None, ()))
            else:
                send_forged(link, RESULT, number, b"", chance.choice(trees), chance)

    def fuzz():
        trees = [*typical_trees(), [hal.remote(1), hal.remote(2)]]
        listener, _ = hooks.hal_listen("liar")
        for _ in fuzzing.each_round(rounds):
            (server := threading.Thread(target=reply, args=(listener, trees))).start()
            with hal.connect("liar") as client:
                try:
                    read_all(chance.choice((client.call, lambda m: client.submit(m).result()))("m"))
                    outcomes["read"] += 1
                except (hal.HalError, ExceptionGroup, OSError) as error:
                    outcomes["crashed" if "was closed before" in str(error) else "refused"] += 1
            server.join()
        assert min(outcomes["read"], outcomes["refused"]) > rounds // 100
        assert not outcomes["crashed"]

    in_little_memory(fuzz)


@pytest.mark.fuzz
def test_a_call_that_nobody_withdrew_does_not_pass_for_cancelled():
    hooks = host_hooks()
    listener, _ = hooks.hal_listen("liar")

    def reply():
        while (channel := hooks.hal_accept(listener, None, 30)) is None:
            pass
        with contextlib.closing(ForgingLink(hooks, channel, is_server=True)) as link:
            link.send_bare(WITHDRAWN, link.receive(30).number, "")

    (server := threading.Thread(target=reply)).start()
    try:
        with hal.connect("liar") as client, pytest.raises(hal.CorruptDataError):
            client.submit("m").result(30)
    finally:
        server.join()
        hooks.hal_hang_up(listener)


@pytest.mark.fuzz
def test_an_array_whose_strides_overflow_is_refused(spawn, monkeypatch):
    worker, array = spawn(), hal.shared_array(5, "u1")
    lie = np.lib.stride_tricks.as_strided(array, strides=(1 << 62,))
    monkeypatch.setattr("hal.ipc.references.leaves.mapping_of", lambda _: mapping_of(array))
    with pytest.raises(hal.CorruptDataError, match="outside its memory"):
        worker.call("evaluate", "x[0].sum()", [lie])


@pytest.mark.parametrize("name", ["\ud800", "a\0"], ids=["surrogate", "null"])
@pytest.mark.fuzz
def test_a_class_with_a_name_that_none_can_have_is_refused(name):
    record = collections.namedtuple("Record", "x")
    with hal.Server(Reader(), "reader").start(), hal.connect("reader") as client:
        text = json.dumps({"module": "m", "name": name, "form": "namedtuple", "fields": ["x"]})
        describer._classes[record] = text.encode()
        with pytest.raises(hal.CorruptDataError, match="not valid"):
            client.call("read", record(1))


@pytest.mark.parametrize(
    "structure",
    [
        {"names": ["a"], "formats": ["<f4"], "offsets": [2**31 - 1], "itemsize": 4},
        {"names": ["a"], "formats": ["|V2147483647"], "offsets": [2], "itemsize": 4},
        {"names": ["a", "b"], "formats": ["|V2147483647"] * 2},
    ],
    ids=["offset", "size", "sum"],
)
@pytest.mark.fuzz
def test_a_structure_whose_fields_overflow_is_refused(shm_folder, structure):
    store(shm_folder, forge({"tree": "a"}, [[[structure, [0]]], [0], [1]]))
    with pytest.raises(hal.CorruptDataError, match="outside its item"):
        hal.attach("stored")


@pytest.mark.fuzz
def test_a_field_of_countless_empty_items_is_refused(shm_folder):
    structure = {"names": ["a"], "formats": [[{"names": [], "formats": []}, [2**31 - 1]]]}
    store(shm_folder, forge({"tree": "a"}, [[[structure, [0]]], [0], [1]]))
    with pytest.raises(hal.CorruptDataError, match="empty items"):
        hal.attach("stored")


@pytest.mark.fuzz
def test_a_numpy_string_that_is_not_unicode_is_refused(shm_folder):
    payload = b'"<U1"\n' + struct.pack("<I", 0x110000)
    values = struct.pack("<cQ", b"g", len(payload)) + payload
    store(shm_folder, forge({"tree": "v"}, [[], [], []], values=values))
    with pytest.raises(hal.CorruptDataError, match="not Unicode"):
        hal.attach("stored")


@pytest.mark.fuzz
def test_a_slot_that_only_claims_to_be_huge_is_not_filled():
    hollow = system.memfd(b"hollow")
    os.ftruncate(hollow.fileno(), 1 << 30)
    fcntl.fcntl(hollow, system.F_ADD_SEALS, system.SEAL_SHRINK)
    with pytest.raises(hal.CorruptDataError, match="sealed shared memory"):
        host_hooks().hal_import(Export(b"memfd", hollow))
    assert os.fstat(hollow.fileno()).st_blocks == 0


@pytest.mark.parametrize("variant", parameters(["shm", "vulkan", "cuda-sim", "cuda"]))
def test_a_damaged_export_is_imported_or_refused(request, variant, tmp_path):
    chance, refused = random.Random(0), 0
    with hal.open(prepare(request, variant)) as device, open(tmp_path / "file", "wb") as file:
        hooks, (pipe, other_end) = inner_of(device).hooks, map(Descriptor, os.pipe())
        token, own = hooks.hal_export(memory := hooks.hal_alloc(1 << 16, "device", True))
        descriptors = [own, own, own, None, pipe, other_end, Descriptor(os.dup(file.fileno()))]
        for _ in range(300):
            damaged = token if chance.random() < 0.2 else damage_bytes(token, chance)[:128]
            export = Export(damaged, chance.choice(descriptors))
            with pytest.raises(hal.CorruptDataError):
                host_hooks().hal_follow(Export(chance.choice((b"bundle", damaged)), export[1]))
            if "hal_import_event" in hooks.present:
                with pytest.raises(hal.CorruptDataError):
                    hooks.hal_import_event(damaged)
            try:
                imported = hooks.hal_import(export)
            except hal.HalError:
                refused += 1
            else:
                assert imported.nbytes <= memory.nbytes
                hooks.hal_free(imported)
        hooks.hal_free(memory)
    assert refused > 200


@fuzzing.rounds(1500)
def test_a_damaged_setting_is_read_or_refused(rounds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance, outcomes = random.Random(0), collections.Counter()
    settings = 'backend = "shm:0"\r\nisolated = false # größe\r\n'
    files = [
        ("hal.toml", settings.encode("utf-8-sig")),
        ("hal.toml", settings.encode("utf-16")),
        ("hal.toml", b"backend = [[{a = 1000}]]\nisolated = 1999-01-01"),
        ("pyproject.toml", f"[project]\nx = [[1], 22]\n[tool.hal]\n{settings}".encode()),
    ]
    for _ in range(rounds):
        name, text = chance.choice(files)
        (tmp_path / name).write_bytes(damage_bytes(text, chance))
        for read in (config.backend_choice, config.isolation_choice):
            try:
                read(None)
                outcomes["read"] += 1
            except hal.ConfigError as error:
                assert name in str(error)  # noqa: PT017
                outcomes["refused"] += 1
        (tmp_path / name).unlink()
    assert min(outcomes["read"], outcomes["refused"]) > rounds // 10
