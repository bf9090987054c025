"""Settings of an evaluation."""

from __future__ import annotations

from robolearn.core.settings import Count, Positive, Seed, Weight
from robolearn.robot.settings import DriverSettings


class EvalSettings(DriverSettings):
    episodes: Count = 10
    """How many episodes to run."""
    seed: Seed = 0
    """The first episode's seed; each later one gets the next number."""
    sample: bool = False
    """Draw actions as in training, in place of the likeliest."""
    parameter_noise: Weight = 0.0
    """Add noise of this deviation to the actor's weights, anew for each episode."""
    noise_distance: Positive | None = None
    """Adapt that deviation until actions, scaled to ±1, are this far from the clean ones."""
    success_return: float | None = None
    """Count an episode with at least this return as a success, whatever the robot says."""
    log: str | None = None
    """Write every step into this file, as JSON Lines."""
    video: str | None = None
    """Film the episodes into this .gif or .mp4 file."""
    encoder: str | None = None
    """Allow a policy that has no ONNX graph to import this encoder, which torch then runs."""
    actor: str | None = None
    """Allow it to import this network of its actor."""
    follow: bool = False
    """Evaluate each checkpoint of the run REF as it appears, on a simulator, for RUN@best."""
