"""A tensor to a worker, which fills it, and back, beside torch.multiprocessing."""

import functools
from typing import Any

import numpy as np
import torch
import torch.multiprocessing

import hal
from benchmarks.timing import Contender, check_equal, expect_faster, race, report

_ONES = np.ones(1 << 20, np.float32)
_PEER = "torch.multiprocessing"


class _Filler:
    def fill(self, tensor: hal.Tensor) -> None:
        tensor.fill(1)


def _finish(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize()


def _fill_for_torch(pipe: Any) -> None:
    """It answers with nothing, since torch cannot send on a CUDA tensor that it has received.

    The last tensor lives until the next has arrived, so torch keeps its memory open.
    """
    while (tensor := pipe.recv()) is not None:
        _finish(tensor.fill_(1))
        pipe.send_bytes(b"")


def race_loans(backend: str, torch_device: str, rounds: int) -> None:
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()  # which is faster than its queues, and pickles as they do
    process = context.Process(target=_fill_for_torch, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    sent = torch.zeros(_ONES.shape, dtype=torch.float32, device=torch_device)

    def send() -> None:
        pipe.send(sent)
        pipe.recv_bytes()

    def check_sent(_: None) -> None:
        nonlocal sent
        check_equal(sent.cpu().numpy(), _ONES)
        # A new one, since each send of a CUDA tensor leaves a record that lives as long as it does.
        _finish(sent := torch.zeros_like(sent))

    try:
        with hal.open(backend) as device, hal.spawn(_Filler) as worker:
            lent = device.zeros(_ONES.shape, _ONES.dtype)

            def check_lent(_: None) -> None:
                check_equal(lent.numpy(), _ONES)
                lent.fill(0)
                device.synchronize()

            ours = Contender("plughal", functools.partial(worker.call, "fill", lent), check_lent)
            times = race([ours, Contender(_PEER, send, check_sent)], rounds, None)
        pipe.send(None)
        process.join(30)
    finally:
        process.kill()
        process.join()
        pipe.close()
    report("A tensor of 4 MiB to a worker, which fills it, and back", times)
    expect_faster(times, 3, _PEER)
