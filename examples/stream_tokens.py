"""distilgpt2's tokens, streamed from two replicas that share one copy of the weights.

    pip install . torch transformers
    python examples/stream_tokens.py

Two stories are written at once. The reader of the second stops half-way, and so does its replica.
"""

import asyncio
import itertools
import os
from pathlib import Path

import torch
import transformers

import hal

MODEL, TOKENS = "distilbert/distilgpt2", 60


class Writer:
    def __init__(self, weights):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        with torch.device("meta"):  # allocates nothing
            config = transformers.AutoConfig.from_pretrained(MODEL)
            self.model = transformers.AutoModelForCausalLM.from_config(config).eval()
        hal.load_state_dict(self.model, weights.attach(framework="torch"))
        self.written = 0

    @torch.no_grad()
    def write(self, prompt, count):
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids
        for _ in range(count):
            token = self.model(ids).logits[:, -1:].argmax(-1)
            ids = torch.cat([ids, token], dim=1)
            self.written += 1
            yield self.tokenizer.decode(token[0])

    def report(self):
        status = Path("/proc/self/status").read_text()
        shared_kib = int(status.partition("RssShmem:")[2].split()[0])
        return (
            f"Replica {os.getpid()} wrote {self.written} tokens, over {shared_kib >> 10} MiB shared"
        )


async def read(writer, prompt, most):
    story, numbers = prompt, itertools.count(1)
    async with await writer.submit("write", prompt, TOKENS) as tokens:  # leaving it stops the rest
        async for token in tokens:
            story += token
            if next(numbers) == most:
                break
    print(f"{most} tokens: {story!r}")


async def main(writer):
    await asyncio.gather(
        read(writer, "The lighthouse keeper", TOKENS), read(writer, "Once upon a time", TOKENS // 2)
    )


model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
state = model.state_dict() | dict(model.named_buffers())
with hal.publish(f"distilgpt2-{os.getpid()}", state) as weights:
    del model, state  # the bundle is now the only copy
    print(f"Published {weights.nbytes >> 20} MiB")
    with hal.spawn(Writer, (weights,), replicas=2, env={"OMP_NUM_THREADS": "1"}) as writer:
        asyncio.run(main(writer))
        print(*writer.broadcast("report"), sep="\n")
