"""`hal serve`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.testing.comparing import assert_same
from support.commands import COMMAND, invoke, refusal
from support.graphs import SUMS, WORDS, X, built
from support.processes import wait_until

MODULE = """
import contextlib
import os, pathlib, time

class Greeter:
    def __init__(self, greeting="hello", times=1):
        print("loading")
        self.words = [greeting] * times

    def greet(self):
        return self.words

    def hold(self):
        pathlib.Path("begun").touch()
        while not os.path.exists("go on"):
            time.sleep(0.005)
        return "finished"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        print("left")

class Ready:
    def __call__(self):
        raise AssertionError("it is to be served, not called")

ready = Ready()

def make():
    return ready

@contextlib.contextmanager
def lifespan():
    yield ready

def broken():
    raise KeyError("weights")
"""


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("shop").mkdir()
    Path("shop/front.py").write_text(MODULE)
    Path("shop/needy.py").write_text("import not_installed")
    yield
    for name in ("shop", "shop.front"):
        sys.modules.pop(name, None)


@contextlib.contextmanager
def serving(*arguments):
    command = [*COMMAND, "serve", *arguments, "--name", "served", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert json.loads(process.stdout.readline()) == {"name": "served", "pid": process.pid}
            with hal.connect("served") as client:
                yield process, client
        finally:
            process.kill()


def test_it_serves_a_class_from_the_working_directory_and_stops_cleanly_on_sigterm(shm_folder):
    options = ["--arg", "greeting=hi", "--arg", "times=2", "--threads", "2", "--max-clients", "1"]
    with serving("shop.front:Greeter", *options) as (process, client):
        held = client.submit("hold")
        wait_until(Path("begun").exists)
        with pytest.raises(hal.ClosedError), hal.connect("served") as second:
            second.call("greet")
        process.send_signal(signal.SIGTERM)
        Path("go on").touch()
        assert held.result() == "finished"
        assert (*process.communicate(), process.returncode) == ("", "loading\nleft\n", 0)
    assert os.listdir(shm_folder) == []


def test_replicas_are_watched_taken_over_and_stopped_cleanly(shm_folder):
    with serving("shop.front:Greeter", "--replicas", "2", "--call-timeout", "1") as (old, client):
        assert len(set(client.pids) - {old.pid}) == 2
        with pytest.raises(hal.CallTimeoutError, match="longer than 1 s"):
            client.call("hold")
        wait_until(lambda: client.stats().restarts == 1)
        wait_until(lambda: all(replica.ready for replica in client.stats().replicas))
        with serving("shop.front:Greeter", "--arg", "greeting=hi", "--replace") as (new, _):
            printed, logged = old.communicate()
            assert (printed, old.returncode, client.call("greet")) == ("", 0, ["hi"])
            assert (logged.count("loading"), logged.count("left")) == (3, 2)
            assert "kills replica" in logged
            new.terminate()
            assert new.wait() == 0
    assert os.listdir(shm_folder) == []


def test_a_target_that_fails_in_a_replica_is_explained():
    words = refusal("serve", "shop.front:broken", "--name", "n", "--replicas", "2")
    assert words.startswith("hal: Calling shop.front:broken raised KeyError: 'weights'")


@pytest.fixture
def servers(monkeypatch):
    """The servers that the command has made, each of which returns at once."""
    made = []
    monkeypatch.setattr(hal.Server, "run", lambda server: made.append(inner_of(server)))
    return made


def test_the_class_and_the_server_get_their_options(servers):
    options = [
        "--arg",
        "greeting=hi",
        "--arg",
        "times=2",
        "--threads",
        "3",
        "--allow-pickle",
        "--pool-bytes",
        "0",
    ]
    result = invoke("serve", "shop.front:Greeter", "--name", "n", *options)
    assert f"Serving shop.front:Greeter as 'n', in process {os.getpid()}" in result.stdout
    [server] = servers
    assert (server._target.words, server._options) == (["hi", "hi"], (3, 128, 0, True))


@pytest.mark.parametrize("target", ["ready", "make", "lifespan"])
def test_a_function_is_called_and_a_callable_object_is_not(target, servers):
    invoke("serve", f"shop.front:{target}", "--name", "n")
    assert [server._target for server in servers] == [sys.modules["shop.front"].ready]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("shop.front", 2, "neither package.module:Class nor model.onnx"),
        ("shop.front:Greeter --arg times", 2, "'times' is not KEY=VALUE"),
        ("shop.back:Greeter", 1, "There is no module 'shop.back'"),
        ("shop.front.py:Greeter", 1, "Leave out the .py"),
        ("shop.needy:Greeter", 1, "No module named 'not_installed'"),
        ("shop.front:Greter", 1, "Did you mean 'Greeter'?"),
        ("shop.front:broken", 1, "Calling shop.front:broken raised KeyError: 'weights'"),
        ("shop.front:Greeter --arg colour=red", 1, "unexpected keyword argument 'colour'"),
        ("shop.front:ready --arg times=2", 1, "takes no --arg"),
        ("missing.onnx", 1, "missing.onnx does not exist"),
    ],
)
def test_a_target_that_cannot_be_served_is_explained(arguments, code, words):
    assert words in refusal("serve", *arguments.split(), "--name", "n", code=code)


def test_a_name_that_is_taken_is_refused():
    with hal.Server([], "taken"):
        assert "is running already" in refusal("serve", "shop.front:ready", "--name", "taken")


@pytest.mark.onnx
def test_a_model_offers_run_and_its_names_and_nothing_that_would_end_it():
    Path("sums.onnx").write_bytes(built(SUMS))
    with serving("sums.onnx") as (process, client):
        model = client.proxy
        assert (model.input_names(), model.output_names()) == (["x", "bias"], ["sum", "negated"])
        with pytest.raises(ValueError, match="'bias' is missing"):
            model.run({"x": X})
        with pytest.raises(AttributeError):
            client.call("close")
        assert_same(model.run({"x": X, "bias": X[0]}), {"sum": X + X[0], "negated": -X})
        assert list(model.run({"x": X, "bias": X[0]}, ["negated"])) == ["negated"]
        process.terminate()
        assert (*process.communicate(), process.returncode) == ("", "", 0)


@pytest.mark.onnx
def test_a_model_is_served_by_replicas():
    Path("sums.onnx").write_bytes(built(SUMS))
    with serving("sums.onnx", "--replicas", "2") as (_, client):
        found = client.broadcast("run", {"x": X, "bias": X[0]}, ["negated"])
        assert_same(found, [{"negated": -X}] * 2)


@pytest.mark.onnx
def test_an_isolated_model_gives_strings_as_lists():
    Path("words.onnx").write_bytes(built(WORDS))
    with serving("words.onnx", "--arg", "isolated=true") as (process, client):
        assert client.call("run", {"text": np.array([["a", "ß"]])}) == {"turned": [["a"], ["ß"]]}
        text = np.array([["a\0", "ß"], ["", "d"]], object)
        assert client.call("run", {"text": text}) == {"turned": text.T.tolist()}
        assert client.call("providers") == ["CPUExecutionProvider"]
        process.terminate()
        assert (*process.communicate(), process.returncode) == ("", "", 0)


@pytest.mark.onnx
def test_a_file_that_is_no_model_is_named_as_such():
    Path("words.onnx").write_text("words")
    assert "is not a model that can be loaded" in refusal("serve", "words.onnx", "--name", "n")
