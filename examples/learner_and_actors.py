"""A learner publishes its policy after each step, and two actors always play the newest.

    python examples/learner_and_actors.py

The game is a contextual bandit: given a state, pick the best of four actions. The actors send
what they played to the learner, which improves the policy by its gradient.
"""

import itertools

import numpy as np

import hal

FEATURES, ACTIONS, BATCH = 8, 4, 256
#: The game's secret: the best action for a state is the one that scores most by this matrix.
SECRET = np.random.default_rng(0).standard_normal((FEATURES, ACTIONS))


def chances(weights, states):
    scores = np.exp((scores := states @ weights) - scores.max(axis=1, keepdims=True))
    return scores / scores.sum(axis=1, keepdims=True)


class Actor:
    def __init__(self, name):
        self.policy, self.random = hal.watch(name), np.random.default_rng()

    def play(self):
        """Sleep until there is a new policy, play a batch with it, and so on for ever."""
        for policy in self.policy:
            states = self.random.standard_normal((BATCH, FEATURES))
            actions = self.random.multinomial(1, chances(policy["weights"], states))
            rewards = actions.argmax(axis=1) == (states @ SECRET).argmax(axis=1)
            yield policy["step"], states, actions, rewards
            if policy["is_last"]:
                return


def main():
    name, weights, steps = f"policy-{np.random.default_rng().integers(1 << 32)}", 0 * SECRET, 200
    with hal.spawn(Actor, (name,)) as first, hal.spawn(Actor, (name,)) as second:
        games = [actor.call("play") for actor in (first, second)]
        for step in range(steps + 1):
            policy = {"weights": weights, "step": step, "is_last": step == steps}
            bundle = hal.publish(name, policy, replace=True)
            for played, states, actions, rewards in map(next, games):
                assert played == step
                errors = (actions - chances(weights, states)) * (rewards - rewards.mean())[:, None]
                weights = weights + 4 * states.T @ errors / BATCH
            if step % 50 == 0:
                print(f"Step {step:3}: {rewards.mean():.0%} of an actor's actions are the best")
        assert not list(itertools.chain(*games))
        bundle.close()


if __name__ == "__main__":
    main()
