"""From sentences to MiniLM's embeddings of their tokens, in a worker and in this process."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import hal
from benchmarks.timing import Contender, check_same, expect_within, race, report

_MODEL, _OUTPUT = "Xenova/all-MiniLM-L6-v2", "last_hidden_state"
_WHOLE = "plughal, with the tokenizer in the worker too"
_SENTENCES = [
    "Where is my parcel?",
    "The ferry to the island does not run when the wind is from the north.",
    "Please reset the password for my account.",
    "Let the dough rest overnight in the fridge, then bake it at 230 °C for half an hour.",
    "Thanks, that worked!",
    "The committee put off its vote until the auditors had seen last year's accounts.",
    "How do I convert a list of strings to integers?",
    "She tuned the cello, opened the window, and played until the neighbours came home.",
    "Battery life is poor, but the screen is the best I have seen at this price.",
    "Glaciers carve U-shaped valleys, whereas rivers cut V-shaped ones.",
    "Is the café on Rue Saint-Denis open on Sundays?",
    "After the update, the printer shows error 0x4F and will not pull paper from the lower tray.",
    "Two tickets for the late show, please.",
    "The patient reported mild dizziness on standing, which passed within a minute.",
    "A late header from a corner sent the visitors through to the semi-final.",
    "Tenants must give thirty days' notice in writing, and return every key on the day they leave, "
    "or the cost of new locks will be taken from the deposit.",
]


class _Encoder:
    def __init__(self, path: str) -> None:
        tokenizer = Tokenizer.from_file(path)
        # The file pads every sentence to 128 tokens, which would hide the cost of a call.
        tokenizer.padding = Padding()
        self._tokenizer = tokenizer.compile()

    def feeds(self, sentences: list[str]) -> dict[str, np.ndarray]:
        encodings = self._tokenizer.encode_batch(sentences)
        return {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }


class _Embedder(_Encoder):
    def __init__(self, tokenizer: str, model: str, threads: int) -> None:
        super().__init__(tokenizer)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def embed(self, sentences: list[str]) -> np.ndarray:
        return self._session.run([_OUTPUT], self.feeds(sentences))[0]


def single_sentences(rounds: int) -> None:
    _compare(1, rounds)


def sentence_batches(rounds: int) -> None:
    _compare(8, rounds)


def _compare(size: int, rounds: int) -> None:
    batches = [_SENTENCES[at : at + size] for at in range(0, len(_SENTENCES), size)]
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        times = _race_embedders(batches, threads, rounds)
        title = f"{len(_SENTENCES)} sentences through MiniLM, {size} at a time"
        report(f"{title}, with intra_op_num_threads={threads}", times)
        expect_within(times, 1.05, "in-process")


def _race_embedders(batches: list[list[str]], threads: int, rounds: int) -> dict[str, list[float]]:
    tokenizer = hf_hub_download(_MODEL, "tokenizer.json")
    path = hf_hub_download(_MODEL, "onnx/model.onnx")
    here = _Embedder(tokenizer, path, threads)

    def run(embed: Callable[[list[str]], Any]) -> list[Any]:
        return [embed(batch) for batch in batches]

    def finish(embeddings: list[Any]) -> None:
        check_same(embeddings, expected)
        if threads > 1:
            time.sleep(0.1)  # ONNX Runtime's threads spin for a while, at the next contender's cost

    expected = run(here.embed)
    with (
        hal.OnnxModel(path, options={"intra_op_num_threads": threads}) as model,
        hal.spawn(_Embedder, (tokenizer, path, threads)) as worker,
    ):
        ways = {
            "plughal": lambda batch: model.run(here.feeds(batch))[_OUTPUT],
            _WHOLE: worker.proxy.embed,
            "in-process": here.embed,
        }
        runs = {name: functools.partial(run, embed) for name, embed in ways.items()}
        return race([Contender(*each, finish) for each in runs.items()], rounds)
