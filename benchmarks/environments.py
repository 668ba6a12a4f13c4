"""Two gymnasium environments, each in a worker, beside gymnasium's own vector environments."""

import contextlib
import functools
import itertools
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import hal
from benchmarks.timing import Contender, check_same, expect_faster, race, report

_NAME, _COUNT, _STEPS = "CartPole-v1", 2, 1000
_ACTIONS = list(np.random.default_rng(0).integers(2, size=(_STEPS, _COUNT)))


class _Environment:
    """The step after an episode's end starts the next, as in gymnasium's vector environments."""

    def __init__(self) -> None:
        self._environment, self._has_ended = gymnasium.make(_NAME), False

    def reset(self, seed: int | None = None) -> Any:
        self._has_ended = False
        return self._environment.reset(seed=seed)

    def step(self, action: int) -> Any:
        if self._has_ended:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        step = self._environment.step(action)
        self._has_ended = step[2] or step[3]
        return step


class _Workers:
    """A vector environment, whose infos are a tuple with one for each worker."""

    def __init__(self, workers: list[hal.Worker]) -> None:
        self._workers = workers

    def reset(self, seed: int) -> None:
        for index, worker in enumerate(self._workers):
            worker.call("reset", seed + index)

    def step(self, actions: np.ndarray) -> Any:
        pairs = zip(self._workers, actions.tolist())
        futures = [worker.submit("step", action) for worker, action in pairs]
        *columns, infos = zip(*[future.result() for future in futures])
        return *map(np.array, columns), infos


def vector_steps(rounds: int) -> None:
    makers = [functools.partial(gymnasium.make, _NAME)] * _COUNT
    (reference := SyncVectorEnv(makers)).reset(seed=0)
    # The last step depends on all before it, through the state and the episodes' random starts.
    expected = [reference.step(actions) for actions in _ACTIONS][-1]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(hal.spawn(_Environment)) for _ in range(_COUNT)]
        vectors: dict[str, Any] = {"plughal": _Workers(workers)}
        for label, is_shared in (("shared memory", True), ("pipes", False)):
            # Without its copy, which is faster, though each step then overwrites the last.
            vector = AsyncVectorEnv(makers, shared_memory=is_shared, copy=False, context="spawn")
            stack.callback(vector.close)
            vectors[f"AsyncVectorEnv, {label}"] = vector
        vectors["SyncVectorEnv, in-process"] = SyncVectorEnv(makers, copy=False)
        times = race([_stepper(*each, expected) for each in vectors.items()], rounds, _STEPS)
    report(f"A step of {_COUNT} {_NAME} environments", times)
    expect_faster(times, 2, "AsyncVectorEnv")


def _stepper(name: str, vector: Any, expected: Any) -> Contender:
    actions = itertools.cycle(_ACTIONS)

    def finish(step: Any) -> None:
        check_same(step[:4], expected[:4])
        vector.reset(seed=0)

    vector.reset(seed=0)
    return Contender(name, lambda: vector.step(next(actions)), finish)
