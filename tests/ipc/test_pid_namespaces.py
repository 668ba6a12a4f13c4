"""A server and a client that are in different PID namespaces, as containers are."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import hal
from support.commands import printed, refusal, reported
from support.processes import background_python, run_python, wait_until

SERVE = "from support.service import Service; hal.serve({}, 'inside', {})"


def unshared(*options):
    as_user = [] if os.geteuid() == 0 else ["--map-current-user"]  # whose folder stays the same
    prefix = ["unshare", *as_user, "--pid", "--fork", "--kill-child", *options]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a PID namespace")
    return prefix


def children_of(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    return sorted(int(child) for task in tasks for child in task.read_text().split())


def test_a_server_in_an_inner_namespace_has_the_id_that_it_has_here():
    with (
        background_python(SERVE.format("Service()", ""), unshared("--mount-proc")) as process,
        hal.connect("inside", timeout=60) as client,
    ):
        [pid] = children_of(process.pid)
        assert client.call("evaluate", "os.getpid()") == 1
        assert (client.pid, client.pids, client.stats().replicas[0].pid) == (pid, [pid], pid)
        assert f"`kill {pid}`" in refusal("rm", "inside")
        [listed] = reported("ls")
        assert (listed["pid"], listed["nbytes"] > 1 << 20) == (pid, True)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not reported("ls"))
        with pytest.raises(hal.WorkerDiedError, match=rf"\(process {pid}\)"):
            client.call("echo", 1)


def test_so_have_its_replicas():
    code = SERVE.format("Service", "replicas=2")
    with (
        background_python(code, unshared("--mount-proc")) as process,
        hal.connect("inside", timeout=60) as client,
    ):
        [pid] = children_of(process.pid)
        assert (client.pid, sorted(client.pids)) == (pid, children_of(pid))
        assert all(f"\n{replica} " in printed("show", "inside") for replica in client.pids)


@pytest.mark.parametrize("options", [["--mount-proc"], []], ids=["own /proc", "outer /proc"])
def test_a_server_that_cannot_be_seen_has_no_id(options):
    code = """
        import json
        from support.commands import printed, refusal, reported

        with hal.connect("outside") as client, hal.Server([], "beside"):
            ids = [client.pid, *client.pids, client.stats().replicas[0].pid]
            listed = {each["name"]: each["pid"] for each in reported("ls")}
            texts = [repr(client), refusal("rm", "outside"), printed("show", "outside")]
            print(json.dumps([ids, listed, " ".join(texts)]))
    """
    with hal.Server([], "outside").start():
        ids, listed, text = json.loads(run_python(code, unshared(*options)))
    assert (ids, listed) == ([None] * 3, {"beside": 1, "outside": None})
    assert "from its own PID namespace" in text
    assert "None" not in text
    assert "kill" not in text
