"""Training from Python: slow down once the pole stays up, and stop when it does so reliably.

python callbacks.py runs/cart
"""

import sys
from typing import Any

import robolearn

RUN, ROBOT = sys.argv[1], {"robot": "gym:CartPole-v1", "pace": "lockstep"}
returns: list[float] = []


def watch(event: dict[str, Any]) -> bool:
    if event["kind"] == "episode":
        if event["return"] >= 200 > max(returns, default=0):
            robolearn.tune(RUN, actor_rate=2e-4)
        returns.append(event["return"])
    return sum(returns[-5:]) / 5 >= 400


status = robolearn.train(RUN, algo="ppo", steps=100_000, seed=0, callbacks=[watch], **ROBOT)
result = robolearn.evaluate(RUN, **ROBOT)
print(f"{status['steps']} steps, and a mean return of {result['mean_return']:.0f}")
