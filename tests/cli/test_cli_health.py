"""What `hal ls`, `show` and `top` say of servers."""

import json
import re

import pytest

import hal
from support.commands import invoke, printed, refusal, reported
from support.models import Model, endpoint_of, started


@pytest.mark.parametrize("way", ["server", "fleet"])
def test_ls_and_show_give_the_statistics_of_a_server_that_is_stuck(way, tmp_path):
    with endpoint_of(way) as model:
        model.call("sleep", 0.01)
        model.submit("evaluate", "1 / 0").exception()
        count = len([started(model, "hog", tmp_path / str(pid)) for pid in model.pids])
        model.submit("pid")
        [listed], shown = reported("ls"), reported("show", "model")
        for document in (listed, shown):
            stats = document["stats"]
            counts = [stats[name] for name in ("calls", "errors", "queued", "running", "restarts")]
            assert (counts, document["in_use"]) == ([2, 1, 1, count, 0], True)
            assert [replica["pid"] for replica in stats["replicas"]] == model.pids
            assert stats["latencies"]["sleep"]["p99"] >= 0.01
        row = rf"model +{count}/{count} +2 +1 +1 +{count} +hog, [\d.]+ .?s +0"
        assert re.search(row, printed("ls"))
        details = printed("show", "model")
        assert re.search(r"sleep +1 +0( +[\d.]+ m?s){4}", details)
        assert re.search(rf"{model.pids[0]} +yes .* hog, ", details)


def test_top_follows_the_calls_between_its_readings(monkeypatch):
    def work(_):
        for _ in range(next(counts)):
            client.call("echo", 1)

    monkeypatch.setattr("hal.cli.health.sleep", work)
    with hal.Server(Model(), "model").start(), hal.connect("model") as client:
        client.call("pid")
        counts = iter((5, 0, 7, 3))
        lines = printed("top", "--count", "3", "--json").splitlines()
        readings = [json.loads(line)[0] for line in lines]
        assert [each["stats"]["calls"] for each in readings] == [6, 6, 13]
        recent = [{name: it["calls"] for name, it in each["recent"].items()} for each in readings]
        assert recent == [{"echo": 5}, {}, {"echo": 7}]
        assert re.search(r"model +echo +[\d,.]+ +0", printed("top", "model", "--count", "1"))
        assert "no server 'modle'" in refusal("top", "modle")


def test_top_with_no_server_says_so():
    assert "no servers" in invoke("top", "--count", "1", "--interval", "0.01").stdout
