"""MiniLM's sentence embeddings over HTTP, from two replicas that batch their requests.

    pip install ".[onnx,examples]" fastapi transformers uvicorn && cd examples
    hal serve embedding_service:Embedder --name embedder --replicas 2 --max-queued 1000 &
    uvicorn embedding_service:app
    curl 'http://127.0.0.1:8000/embed?text=Hello'

Kill a replica, or restart `hal serve`, and the requests still get their answers.
"""

import contextlib

import fastapi
import numpy as np

import hal

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self):
        from huggingface_hub import hf_hub_download
        from transformers import AutoTokenizer

        self.tokenize = AutoTokenizer.from_pretrained(MODEL)
        path = hf_hub_download(MODEL, "onnx/model.onnx")
        self.model = hal.OnnxModel(path, isolated=False, options={"intra_op_num_threads": 1})

    @hal.batched(max_size=32, wait=0.002)
    def embed(self, texts):
        feeds = self.tokenize(texts, padding=True, truncation=True, return_tensors="np")
        tokens = self.model.run(feeds)["last_hidden_state"]
        sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@contextlib.asynccontextmanager
async def lifespan(app):
    with hal.connect("embedder", timeout=None, reconnect=True) as embedder:
        yield {"embedder": embedder}


app = fastapi.FastAPI(lifespan=lifespan)


@app.get("/embed")
async def embed(request: fastapi.Request, text: str) -> list[float]:
    for _ in range(3):
        try:
            return (await request.state.embedder.submit("embed", text)).tolist()
        except hal.WorkerDiedError:
            continue  # it may have run, and it does no harm to run it again
        except hal.OverloadedError:
            break
    raise fastapi.HTTPException(503)
