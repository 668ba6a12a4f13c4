"""The `hal` command: how it ends, and all its verbs but `publish`, `save` and `serve`."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from collections import namedtuple
from importlib.metadata import entry_points

import numpy as np
import pytest

import hal
from hal.cli.main import main
from hal.cli.output import format_age, format_size, print_table
from hal.plugin import hookimpl, wrap
from support.commands import COMMAND, invoke, printed, refusal, reported
from support.processes import background_python, run_python, wait_until

pytestmark = pytest.mark.quick
BACKEND = """
from hal.errors import BackendUnavailableError
from hal.plugin import Backend, DeviceInfo, hookimpl

class Plugin(Backend):
    api_version = 1

    @hookimpl
    def hal_devices(self):
        {}
"""


def failing_to_list(error):
    class Failing:
        @hookimpl(wrapper=True)
        def hal_list(self):
            yield
            raise error

    return wrap(Failing())


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_importing_hal_loads_none_of_the_command_and_json_does_without_rich():
    run_python("""
        def loaded(*names):
            return [name for name in sys.modules if name.startswith(names)]

        assert not loaded("hal.cli", "hal.__main__", "hal.contrib.files", "click", "rich")
        from hal.cli.main import main

        for arguments in ("--help", "ls --json", "devices --json"):
            main(arguments.split(), standalone_mode=False)
        assert not loaded("rich", "pytest", "onnxruntime")
    """)


def test_the_package_installs_the_command():
    [script] = entry_points(group="console_scripts", name="hal")
    assert script.load() is main


def test_with_no_arguments_it_lists_its_verbs():
    listed = {row.split()[0] for row in rows(invoke().output) if row}
    assert listed >= {"devices", "publish", "save", "ls", "show", "rm", "gc", "serve", "conform"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["frobnicate"], "See `hal --help`"),
        (["--frobnicate"], "See `hal --help`"),
        (["publish", "x.npy"], "Missing option '--name'. See `hal publish --help`"),
        (["serve", "a:B", "--name", "n", "--threads", "0"], "--threads"),
    ],
)
def test_wrong_usage_is_one_line(arguments, words):
    assert words in refusal(*arguments, code=2)


def test_an_unforeseen_error_is_one_line_unless_its_traceback_is_asked_for():
    with failing_to_list(RuntimeError("first\n  second")):
        assert "RuntimeError: first second" in refusal("ls")
        with pytest.raises(RuntimeError):
            invoke("--traceback", "ls")


def test_ctrl_c_is_quiet():
    with failing_to_list(KeyboardInterrupt()):
        result = invoke("ls")
    assert (result.exit_code, result.output) == (130, "")


@pytest.mark.parametrize("arguments", ["ls", "conform shm --collect-only"])
def test_a_closed_pipe_is_quiet(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    hal.publish("weights", None)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        result = subprocess.run([*COMMAND, *arguments.split()], stdout=pipe, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"")


def test_progress_is_drawn_on_a_terminal_and_leaves_the_json_alone(tmp_path, monkeypatch):
    np.save(path := tmp_path / "a.npy", np.arange(5))
    assert invoke("publish", path, "--name", "piped").stderr == ""
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    command = [*COMMAND, "publish", path, "--name", "[/b]", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        drawn = b""
        with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):  # hung up
            while text := file.read(4096):
                drawn += text
        assert json.load(process.stdout)["arrays"] == 1
    assert b"Publishing [/b]" in drawn
    assert b"40/40" in drawn


@pytest.mark.usefixtures("only_these_backends")
class TestDevices:
    def test_it_names_the_setting_that_chose(self, tmp_path, monkeypatch, install_backend):
        real = 'return [DeviceInfo(backend="toy", index=0, name="[red]Toy", memory=1 << 30)]'
        install_backend("toy", source=BACKEND.format(real))
        monkeypatch.chdir(tmp_path)
        assert "toy:0 [red]Toy 1.0 GiB chosen" in rows(printed("devices"))
        assert "toy:0 is chosen by default" in printed("devices")
        (tmp_path / "hal.toml").write_text('backend = "shm"\nisolated = true')
        assert f"shm:0, isolated, is chosen by {tmp_path}/hal.toml." in printed("devices")
        monkeypatch.setenv("HAL_BACKEND", "toy")
        report = reported("devices")
        assert (report["chosen"], report["chosen_by"]) == ("toy:0", "HAL_BACKEND")
        assert [device["id"] for device in report["devices"]] == ["toy:0", "shm:0"]

    def test_it_says_why_each_backend_cannot_run(self, install_backend, caplog):
        no_driver = 'raise BackendUnavailableError("No driver. Install libtoy.")'
        install_backend("toy", source=BACKEND.format(no_driver))
        install_backend("bare", source=BACKEND.format("return []"))
        install_backend("broken", "not_there:Plugin")
        assert "toy cannot run: No driver. Install libtoy." in printed("devices")
        reasons = reported("devices")["unavailable"]
        assert "finds no device" in reasons["bare"]
        assert "Reinstall or remove" in reasons["broken"]
        assert not caplog.records

    def test_it_says_whether_the_core_is_compiled(self, monkeypatch):
        assert ("The compiled core is in use." in printed("devices")) is hal.compiled
        assert reported("devices")["compiled"] is hal.compiled
        monkeypatch.setenv("HAL_COMPILED", "0")
        code = "from hal.cli.main import main; main(['devices', {}])"
        assert "not in use, so calls are slower: HAL_COMPILED" in run_python(code.format(""))
        report = json.loads(run_python(code.format("'--json'")))
        assert report["compiled"] is False
        assert "HAL_COMPILED" in report["why_not_compiled"]

    def test_a_bad_setting_fails_after_the_list(self, monkeypatch):
        monkeypatch.setenv("HAL_BACKEND", "shn")
        result = invoke("devices", "--json")
        report = json.loads(result.stdout)
        assert (result.exit_code, report["chosen"], len(report["devices"])) == (1, None, 1)
        assert "set by HAL_BACKEND" in result.stderr


def test_ls_gives_a_bundles_size_age_and_use(shm_folder):
    assert (reported("ls"), printed("ls")) == ([], "There are no bundles and no servers.\n")
    kept = hal.publish("kept", np.zeros(3 << 10, "u1"), persist=True)
    hal.publish("held", None)
    os.utime(shm_folder / "kept.bundle", (0, then := int(time.time()) - 9000))
    assert rows(printed("ls"))[2] == "kept bundle 3.1 KiB 2 h no removed"
    held, idle = reported("ls")
    assert (held["name"], held["in_use"], held["persists"]) == ("held", True, False)
    assert (idle["nbytes"], idle["created"], idle["in_use"]) == (kept.nbytes, then, False)
    array = hal.attach("kept")
    assert reported("ls")[1]["in_use"] is True
    del array
    assert reported("ls")[1]["in_use"] is False


def test_ls_lists_a_server_while_it_runs_and_says_whether_it_has_a_client():
    with hal.Server([1], "a/b.bundle").start():
        [entry] = reported("ls")
        assert (entry["name"], entry["kind"], entry["pid"]) == ("a/b.bundle", "server", os.getpid())
        assert (entry["in_use"], entry["nbytes"] > 1 << 20, hal.bundles()) == (False, True, [])
        with hal.connect("a/b.bundle") as client:
            assert client.call("count", 1) == 1
            assert rows(printed("show", "a/b.bundle"))[1].endswith(
                f"yes process {os.getpid()} stops"
            )
        wait_until(lambda: reported("ls")[0]["in_use"] is False)
        assert f"`kill {os.getpid()}`" in refusal("rm", "a/b.bundle")
    assert reported("ls") == []


@pytest.mark.parametrize("name", ["[bold]x[/bold]", "[/]", ":smile:", "模型", "نموذج", "w" * 200])
def test_names_print_as_they_are(name):
    hal.publish(name, {name: np.zeros(1)})
    assert printed("ls").count(name) == 1
    assert printed("show", name).count(name) == 2
    assert name in printed("rm", name)
    assert name in refusal("show", name)


def test_a_terminal_and_a_pipe_get_the_same_table_if_it_fits(capsys, monkeypatch):
    tables = []
    monkeypatch.setenv("TERM", "dumb")  # which has no bold
    monkeypatch.setenv("COLUMNS", "80")
    for is_terminal in (True, False):
        monkeypatch.setattr(sys.stdout, "isatty", lambda answer=is_terminal: answer)
        print_table(("name", "size"), [("[bold]x", "1 B"), ("模型", "10.0 KiB")])
        tables.append(capsys.readouterr().out)
    assert tables == ["NAME         SIZE\n[bold]x       1 B\n模型     10.0 KiB\n"] * 2


def test_a_key_cannot_steer_the_terminal():
    hal.publish("keys", {"\x1b[2J\n\ud800": 1})
    assert rows(printed("show", "keys"))[-1] == r"\x1b[2J\n\ud800 int 1"
    assert reported("show", "keys")["leaves"][0]["name"] == "\x1b[2J\n\ud800"


@pytest.mark.parametrize("mark", "\u202e\u2066\u200b\u2028\ufeff\xad\U000e0041", ids=ascii)
def test_nor_can_one_reorder_or_hide_text(mark):
    hal.publish("keys", {f"größe{mark}": mark})
    escaped = ascii(mark)[1:-1]
    assert rows(printed("show", "keys"))[-1] == f"größe{escaped} str '{escaped}'"
    assert escaped in refusal("publish", f"a{mark}.npy", "--name", "n")


def test_show_describes_each_leaf_and_does_not_count_as_a_use():
    weights, pair = np.zeros((2, 3), "f4"), namedtuple("Pair", "a b")
    tree = {"embed": weights, "layers": [pair(weights, "relu")], 7: {}}
    hal.publish("model", tree, persist=True)
    report = reported("show", "model")
    assert report["in_use"] is False
    assert report["leaves"][1] == {
        "name": "layers.0.a",
        "keys": ["layers", 0, "a"],
        "type": "array",
        "dtype": "float32",
        "shape": [2, 3],
        "nbytes": 24,
        "tied_to": "embed",
    }
    assert rows(printed("show", "model"))[4:] == [
        "embed float32 (2, 3) 24 B",
        "layers.0.a float32 (2, 3) tied to embed",
        "layers.0.b str 'relu'",
        "7 dict {}",
    ]


def test_rm_removes_all_of_the_names_or_none_and_readers_keep_their_arrays():
    for name in ("first", "second"):
        hal.publish(name, np.arange(3), persist=True)
    array = hal.attach("first")
    assert "Did you mean 'second'?" in refusal("rm", "first", "secnod")
    assert len(hal.bundles()) == 2
    removed = reported("rm", "first", "second", "first", "third", "--missing-ok")
    assert [entry["name"] for entry in removed] == ["first", "second"]
    assert (hal.bundles(), array.tolist()) == ([], [0, 1, 2])


def test_gc_frees_what_a_killed_process_left_which_ls_does_not_list(shm_folder):
    code = """
        hal.publish("left", np.zeros(1 << 20, "u1"))
        server = hal.Server([], "gone")
        os.kill(os.getpid(), signal.SIGKILL)
    """
    with background_python(code) as process:
        assert process.wait() == -signal.SIGKILL
    assert reported("ls") == []
    assert reported("gc")["freed"] > 1 << 20
    assert (printed("gc"), os.listdir(shm_folder)) == ("Freed 0 B.\n", [])


def test_sizes_and_ages_take_the_largest_unit_that_fits():
    assert list(map(format_size, (1023, 1024, 3 << 29))) == ["1023 B", "1.0 KiB", "1.5 GiB"]
    assert list(map(format_age, (59.9, 60, 3599, 86400))) == ["59 s", "1 min", "59 min", "1 d"]


def test_conform_reports_each_outcome_and_fails_with_a_faulty_backend(install_backend):
    faulty = """if True:
        from hal.plugin import hookimpl
        from plughal_shm import ShmBackend

        class Plugin(ShmBackend):
            is_host = False

            @hookimpl
            def hal_fill(self, stream, target, offset, nbytes, word):
                raise RuntimeError("no fills today")
    """
    install_backend("faulty", source=faulty)
    command = [
        *COMMAND,
        "conform",
        "faulty",
        "--json",
        "-k",
        "test_get_fills or (neighbours_alone and u4)",
        "--tb=line",
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(result.stdout)
    assert (result.returncode, report["exit_code"], result.stderr) == (1, 1, "")
    assert report["passed"] > 0
    assert report["failed"]
    assert all("no fills today" in reason for reason in report["failed"].values())


def test_conform_names_a_backend_that_is_not_installed():
    assert "Did you mean 'shm'?" in refusal("conform", "shn")
