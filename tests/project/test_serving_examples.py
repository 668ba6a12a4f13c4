"""The examples that serve real models."""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
import urllib.request

import numpy as np
import pytest

import hal
from support.processes import TESTS

pytestmark = [pytest.mark.torch, pytest.mark.onnx, pytest.mark.timeout(900)]
EXAMPLES = TESTS.parent / "examples"
TEXTS = ["Hello", "Is the café open on Sundays?", "Rivers cut valleys, and so do glaciers. " * 3]


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=EXAMPLES, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def reference_vectors():
    """From the original weights, by torch, one text at a time."""
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        means = [model(**tokenize(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    return [(mean / mean.norm()).numpy() for mean in means]


def test_every_request_gets_its_vector_while_a_replica_and_then_the_server_are_killed():
    pytest.importorskip("uvicorn")
    expected, stop, answered = reference_vectors(), threading.Event(), threading.Semaphore(0)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask_on(first):
        for index in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(first)):
            query = urllib.parse.urlencode({"text": TEXTS[index % 3]})
            with opener.open(f"http://127.0.0.1:{port}/embed?{query}", timeout=600) as reply:
                np.testing.assert_allclose(json.load(reply), expected[index % 3], atol=1e-4)
            answered.release()

    def await_answers():
        while answered.acquire(blocking=False):
            pass
        for _ in range(100):
            while not answered.acquire(timeout=0.1):
                assert not [loop.result() for loop in loops if loop.done()]

    serve = "hal", "serve", "embedding_service:Embedder", "--name", "embedder", "--replicas", "2"
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(8))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, number = listener.getsockname()[1], listener.fileno()
        web = "uvicorn", "embedding_service:app", "--fd", str(number), "--log-level", "warning"
        server = stack.enter_context(running(*serve))
        stack.enter_context(running(*web, pass_fds=[number]))
        stack.callback(stop.set)
        loops = [pool.submit(ask_on, first) for first in range(8)]
        await_answers()
        with hal.connect("embedder") as client:
            os.kill(client.pids[0], signal.SIGKILL)
            await_answers()
            assert client.stats().restarts == 1
        server.kill()
        server.wait()
        stack.enter_context(running(*serve))
        await_answers()
        stop.set()
        assert [loop.result() for loop in loops] == [None] * 8


@pytest.mark.slow
def test_two_replicas_stream_from_one_copy_and_one_stops_half_way():
    import torch
    import transformers

    command = [sys.executable, EXAMPLES / "stream_tokens.py"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for prompt, count in ("The lighthouse keeper", 60), ("Once upon a time", 30):
        with torch.no_grad():
            inputs = tokenizer(prompt, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        assert f"{count} tokens: {tokenizer.decode(ids)!r}" in printed
    published = int(re.search(r"Published (\d+) MiB", printed)[1])
    reports = re.findall(r"wrote (\d+) tokens, over (\d+) MiB shared", printed)
    (stopped, finished), shared = zip(*sorted((int(count), int(mib)) for count, mib in reports))
    assert (30 <= stopped <= 47, finished) == (True, 60)
    assert min(shared) > 0.9 * published
