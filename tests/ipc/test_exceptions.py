"""What a method raises, as its caller catches it."""

import json
import pickle
import subprocess
import threading

import pytest

import hal
from hal.ipc.wire.exceptions import describe_exception, rebuild_exception
from support.objects import Colour, MissingError, PickyError


class Raiser:
    def fail(self, code):
        import support.objects

        exec(code, {**vars(support.objects), **globals()})


@pytest.fixture(scope="module")
def worker():
    with hal.spawn(Raiser) as worker:
        yield worker


@pytest.fixture(params=["worker", "server"])
def client(request):
    if request.param == "worker":
        yield request.getfixturevalue("worker")
    else:
        with hal.Server(Raiser(), "raiser").start(), hal.connect("raiser") as client:
            yield client


def caught(client, code):
    error = client.submit("fail", code).exception()
    with pytest.raises(type(error)):
        client.call("fail", code)
    return error


def test_it_is_of_its_own_class_and_a_remote_error(client):
    error = caught(client, "json.loads('[1, x]')")
    assert isinstance(error, json.JSONDecodeError)
    assert isinstance(error, hal.RemoteError)
    assert (error.pos, error.doc) == (4, "[1, x]")
    assert error.remote_type == "json.decoder.JSONDecodeError"
    assert str(error).startswith("json.decoder.JSONDecodeError: Expecting value")


def test_its_constructor_does_not_run_and_its_attributes_arrive(client):
    error = caught(client, "raise PickyError(7, colour='red')")
    assert isinstance(error, PickyError)
    assert (error.args, error.code, error.colour) == (("code 7", "more"), 7, "red")
    error = caught(client, "raise MissingError(2, 'gone', 'a.txt')")
    assert (isinstance(error, MissingError), error.errno, error.filename) == (True, 2, "a.txt")
    error = caught(client, "subprocess.run(['false'], check=True)")
    assert (isinstance(error, subprocess.CalledProcessError), error.returncode) == (True, 1)
    assert caught(client, "import no_such_module").name == "no_such_module"


def test_an_attribute_that_is_no_tree_goes_by_pickle_or_else_as_text(client):
    colour = caught(client, "raise PickyError(7, colour={Colour.RED})").colour
    assert colour == ({Colour.RED} if isinstance(client, hal.Worker) else "{<Colour.RED: 1>}")
    lock = caught(client, "raise PickyError(7, colour=threading.Lock())").colour
    assert type(threading.Lock()).__name__ in lock


def test_its_causes_arrive(client):
    error = caught(client, "e = KeyError(1); e.__cause__ = MissingError(); raise OSError from e")
    assert (type(error), type(error.__cause__)) == (OSError, KeyError)
    assert isinstance(error.__cause__.__cause__, MissingError)
    assert type(caught(client, "e = KeyError(); raise e from e").__cause__) is KeyError


def test_a_class_that_cannot_be_loaded_gives_way_to_its_nearest_built_in_base():
    with hal.Server(Raiser(), "raiser").start(), hal.connect("raiser") as client:
        error = caught(client, "raise type('Odd', (ZeroDivisionError,), {'__module__': 'm'})('x')")
    assert isinstance(error, ZeroDivisionError)
    assert (isinstance(error, hal.RemoteError), str(error)) == (True, "m.Odd: x")


@pytest.mark.parametrize("name", ["WorkerDiedError", "CallTimeoutError", "ClosedError"])
def test_the_errors_of_a_call_itself_stay_plain_remote_errors(client, name):
    error = caught(client, f"raise hal.{name}('inner')")
    assert (type(error), error.remote_type) == (hal.RemoteError, f"hal.errors.{name}")


def test_it_can_be_passed_on(worker):
    error = caught(worker, "raise PickyError(7, colour='red')")
    for twin in (pickle.loads(pickle.dumps(error)), passed_on(error)):
        assert (isinstance(twin, PickyError), twin.code, str(twin)) == (True, 7, str(error))


def passed_on(error):
    class Relay:
        def fail(self):
            raise error

    with hal.Server(Relay(), "relay").start(), hal.connect("relay") as client:
        return client.submit("fail").exception()


@pytest.mark.parametrize("key", ["type", "text", "traceback"])
def test_a_damaged_report_is_refused_at_once_and_not_when_it_is_printed(key):
    with pytest.raises(ValueError, match="damaged"):
        rebuild_exception(describe_exception(MissingError("gone")) | {key: {"a": 1}})
