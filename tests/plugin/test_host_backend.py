"""Choosing the backend that supplies channels and the store."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hal
from hal.cli.main import main
from hal.ipc.wire.signposts import list_names
from hal.plugin.discovery import configured_host, hooks_as_host, host_hooks
from support import file_host
from support.hosts import install_file_hosts
from support.processes import background_python, run_python
from support.service import Service


@pytest.fixture(autouse=True)
def project(request, tmp_path, monkeypatch, only_these_backends):
    host_hooks()  # this process stays on the default
    install_file_hosts(request)
    (folder := tmp_path / "project" / "inner").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder.parent


def chosen():
    return hooks_as_host(configured_host())


def suppliers():
    """The packages that have the channels, their capacity, the store and the slots."""
    hooks = chosen()
    return [
        getattr(hooks, name).__self__.__module__.partition(".")[0]
        if name in hooks.present
        else None
        for name in ("hal_send", "hal_capacity", "hal_create", "hal_alloc", "hal_export")
    ]


def test_each_setting_overrides_those_further_away(project, monkeypatch):
    assert chosen() is host_hooks()
    (project / "pyproject.toml").write_text('[tool.hal]\nhost_backend = "files"')
    assert chosen().roles == ("channels", "store")
    assert configured_host().origin == f"[tool.hal] of {project}/pyproject.toml"
    (project / "hal.toml").write_bytes('host_backend = " OnlyStore "\r\n'.encode("utf-16"))
    assert chosen().roles == ("store",)
    monkeypatch.setenv("HAL_HOST_BACKEND", " ")
    assert chosen().roles == ("store",)
    monkeypatch.setenv("HAL_HOST_BACKEND", "SHM")
    assert chosen() is host_hooks()


MIXED = """
from hal.plugin import hookimpl
from plughal_shm import ShmBackend
from support.file_host import Channels, Store
from support.lazy_backend import LazyBackend
class Roomy:
    hal_capacity = hookimpl(lambda self, channel: 99)
"""
SHM, OURS = "plughal_shm", "support"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("files", [OURS, None, OURS, SHM, SHM]),
        ("onlychannels", [OURS, None, SHM, SHM, SHM]),
        ("onlystore", [SHM, SHM, OURS, SHM, SHM]),
    ],
)
def test_what_it_lacks_comes_from_the_default(monkeypatch, name, expected):
    monkeypatch.setenv("HAL_HOST_BACKEND", name)
    assert suppliers() == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class Plugin(LazyBackend, Channels): ...", "own none shm shm shm"),
        ("class Plugin(Channels, Roomy): ...", "own own shm shm shm"),
        ("class Plugin(Store, Roomy): ...", "shm shm own shm shm"),
        ("class Plugin(ShmBackend): is_host = False", "own own own shm shm"),
        ("class Plugin(ShmBackend): ...", "own own own own own"),
    ],
)
def test_only_a_complete_host_supplies_memory(install_backend, monkeypatch, source, expected):
    install_backend("mixed", source=MIXED + source)
    monkeypatch.setenv("HAL_HOST_BACKEND", "mixed")
    assert " ".join({SHM: "shm", None: "none"}.get(each, "own") for each in suppliers()) == expected


def test_devices_take_no_notice_of_it(project):
    (project / "hal.toml").write_text('host_backend = "nothing"')
    with hal.open() as device:
        assert (device.info.id, device.put(np.arange(4)).numpy().sum()) == ("shm:0", 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('host_backend = "flies"', r"Host backend 'flies', set by .*hal\.toml.*mean 'files'"),
        ('host_backend = "lazy"', r"'lazy', set by .*hal\.toml, has neither channels nor a store"),
        ('host_backend = "files:0"', r"set by .*hal\.toml, does not name a host backend"),
        ("host_backend = true", r"host_backend in .*hal\.toml must be a name in quotes"),
        ("host_backend = files", r"hal\.toml is not valid TOML"),
        ('host-backend = "files"', r"hal\.toml has the unknown key.*mean 'host_backend'"),
        ('HostBakend = "files"', r"hal\.toml has the unknown key.*mean 'host_backend'"),
        ('host_backend = "files"\nbakend = "shm"', r"hal\.toml has the unknown key 'bakend'"),
    ],
)
def test_a_wrong_setting_is_named_with_its_place(install_backend, project, text, message):
    install_backend("lazy", "support.lazy_backend:LazyBackend")
    (project / "hal.toml").write_text(text)
    with pytest.raises(hal.ConfigError, match=message):
        chosen()


@pytest.mark.parametrize("text", ["backend = shm", 'bakend = "localhost"', "backend = 3"])
def test_a_mistake_in_another_setting_does_not_concern_it(project, text):
    (project / "hal.toml").write_text(text)
    assert chosen() is host_hooks()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_driver", "no_such_driver"),
        (MIXED + "class Plugin(Channels): hal_send = None", "also needs hal_send"),
        (MIXED + "class Plugin(Channels): is_host = True", "lacks hal_alloc"),
    ],
    ids=["import fails", "half a set", "not complete"],
)
def test_one_that_cannot_run_is_never_a_fallback(install_backend, monkeypatch, source, reason):
    install_backend("bad", source=source)
    monkeypatch.setenv("HAL_HOST_BACKEND", "bad")
    with pytest.raises(hal.BackendUnavailableError, match=f"set by HAL_HOST_BACKEND.*{reason}"):
        chosen()


def test_the_command_says_which_is_in_use(monkeypatch):
    def devices(*arguments):
        return CliRunner().invoke(main, ["devices", *arguments], catch_exceptions=False)

    assert "host backend" not in devices().stdout
    assert json.loads(devices("--json").stdout)["host_backend"] is None
    monkeypatch.setenv("HAL_HOST_BACKEND", "files")
    assert "files, chosen by HAL_HOST_BACKEND, supplies the channels and the store" in (
        devices().stdout
    )
    report = json.loads(devices("--json").stdout)
    assert (report["host_backend"], report["host_backend_by"]) == ("files", "HAL_HOST_BACKEND")
    assert report["unavailable"] == {}  # although it has no device
    monkeypatch.setenv("HAL_HOST_BACKEND", "flies")
    result = devices()
    assert (result.exit_code, "shm:0" in result.stdout) == (1, True)
    assert "Did you mean 'files'?" in result.stderr


def test_its_hal_send_carries_the_calls_of_every_kind_of_worker(project):
    (project / "hal.toml").write_text('host_backend = "flies"')
    code = """
        import contextlib, pathlib
        from support import file_host
        from support.service import Service

        for use in (lambda: hal.spawn(Service), lambda: hal.publish("model", 1)):
            try:
                use()
            except hal.ConfigError:
                print("refused")
        pathlib.Path("../hal.toml").write_text('host_backend = "files"')
        hal.publish("model", 5)
        # From here on, a process that read the settings would choose otherwise.
        os.chdir("/")
        os.environ["HAL_HOST_BACKEND"] = "shm"

        SENDS = "__import__('support.file_host').file_host.sends"
        with hal.spawn(Service, restart=True) as worker:
            here, there = file_host.sends, worker.call("evaluate", SENDS)
            for number in range(9):
                worker.call("echo", number)
            print(worker.call("evaluate", SENDS) - there, file_host.sends - here)
            with contextlib.suppress(hal.WorkerDiedError):
                worker.call("segfault")
            print(worker.call("evaluate", "hal.attach('model')"))
            print(worker.call("evaluate", "hal.spawn(Service).call('evaluate', x)", SENDS))
        here = file_host.sends
        with hal.open("shm", isolated=True) as device:
            print(device.put(np.arange(4)).numpy().sum(), file_host.sends > here)
    """
    assert run_python(code).split() == ["refused", "refused", "10", "11", "5", "1", "6", "True"]


def test_a_default_worker_reads_no_settings_and_searches_for_nothing(project, monkeypatch):
    monkeypatch.setenv("HAL_HOST_BACKEND", "files")
    (project / "hal.toml").write_text("host_backend =")
    slow = ["importlib.metadata", "support.file_host", "tomllib"]
    with hal.spawn(Service) as worker:
        worker.call("execute", "import sys; hal.publish('model', 1)")
        assert worker.call("evaluate", "[name for name in x if name in sys.modules]", slow) == []
        assert hal.attach("model") == 1


def test_a_client_of_a_server_on_other_channels_is_told_so(monkeypatch):
    monkeypatch.setenv("HAL_HOST_BACKEND", "onlychannels")
    code = """
        from hal.ipc.wire.signposts import list_names
        from support.service import Service

        try:
            hal.connect("default", timeout=None)
        except hal.ConfigError as error:
            print(error)
        with hal.Server(Service(), "other").start():
            print(*sorted(info.name for info in list_names()), flush=True)
            input()
        print("stopped", flush=True)
        input()
    """
    with hal.Server(Service(), "default").start(), background_python(code) as other:
        assert "which has 'onlychannels', set by HAL_HOST_BACKEND" in other.stdout.readline()
        assert other.stdout.readline() == "default other\n"
        with pytest.raises(hal.ConfigError, match=rf"process {other.pid}\) has another host"):
            hal.connect("other", timeout=None)
        assert {info.name: info.in_use for info in list_names()}["other"] is None
        print(file=other.stdin, flush=True)
        assert other.stdout.readline() == "stopped\n"
        with pytest.raises(hal.NotFoundError):
            hal.connect("other")


@pytest.mark.parametrize("name", ["files", "onlystore"])
def test_a_server_is_listed_once_beside_the_bundles_of_another_store(monkeypatch, name):
    monkeypatch.setenv("HAL_HOST_BACKEND", name)
    hooks = chosen()
    for module in ("ipc.wire.signposts", "ipc.server.door", "shared.bundles"):
        monkeypatch.setattr(f"hal.{module}.host_hooks", lambda: hooks)
    with hal.Server(Service(), "server"), hal.publish("model", 1):
        assert sorted(info.name for info in list_names()) == ["model", "server"]


def test_a_bundle_from_another_store_is_refused_with_the_remedy():
    with pytest.raises(hal.CorruptDataError, match="same host backend"):
        host_hooks().hal_follow(hal.plugin.Export(b"file"))


def test_the_second_host_backend_imports_only_the_plugin_api():
    nodes = list(ast.walk(ast.parse(Path(file_host.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert {name for name in imported if "hal" in name} == {"hal.errors", "hal.plugin"}


FAULTY = {
    "channels": (
        """
class Plugin(Channels):
    @hookimpl
    def hal_send(self, channel, data, descriptors):
        super().hal_send(channel, data.rstrip(b"\\0"), descriptors[:1])
""",
        ["arrive_whole", "own_messages"],
        "there_and_back",
        "nobody_sees",
    ),
    "store": (
        """
class Plugin(Store):
    @hookimpl
    def hal_commit(self, draft, persist):
        draft.replace = True
        super().hal_commit(draft, True)
""",
        ["is_taken[False]", "lives_while"],
        "nobody_sees",
        "there_and_back",
    ),
}


@pytest.mark.parametrize("role", FAULTY)
def test_the_suite_fails_a_faulty_half_and_skips_the_other(install_backend, role):
    source, failing, passing, skipped = FAULTY[role]
    install_backend("faulty", source=MIXED + source)
    selection = " or ".join([*failing, passing, skipped, "hazards"])
    command = [sys.executable, "-m", "hal", "conform", "faulty", "--json", "-k", selection]
    result = subprocess.run([*command, "--tb=line"], capture_output=True, text=True, timeout=100)
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"], len(report["failed"])) == (1, 1, len(failing))
    assert all(any(name in test for test in report["failed"]) for name in failing)
    [reason] = report["skipped"].values()
    assert "faulty lacks the capability" in reason
    assert role not in reason
