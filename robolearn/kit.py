"""What an algorithm of your own is built from. docs/python.md describes each name."""

from robolearn.algos.base import Algorithm, AlgorithmSettings
from robolearn.algos.optim import Adam, initialise, minimise
from robolearn.algos.returns import vtrace
from robolearn.data.batch import Batch, Rollout, Rollouts, Transitions

__all__ = [
    "Adam",
    "Algorithm",
    "AlgorithmSettings",
    "Batch",
    "Rollout",
    "Rollouts",
    "Transitions",
    "initialise",
    "minimise",
    "vtrace",
]
