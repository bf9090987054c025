"""Settings of the policy server."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from robolearn.core.settings import Positive, Seed, Settings
from robolearn.wire.endpoint import DEFAULT_SERVER, JpegQuality, ListenerSettings


class ServingSettings(Settings):
    """Those that `train` takes too."""

    watch: str | None = None
    """Load and pin every checkpoint that appears in this folder."""
    policy_lag: Annotated[int, Field(ge=0, le=64)] = 0
    """Hold the learner's weights this many versions back, to see how learning stands a delay."""
    outbox_gb: Positive = 10.0
    """Stop when this many GB of steps are waiting on disk for a learner that is away."""


class ServeSettings(ListenerSettings, ServingSettings):
    listen: str = DEFAULT_SERVER
    """The endpoint that robots connect to."""
    learner: str | None = None
    """The learner's endpoint. The default is tcp://127.0.0.1:7542, or none with --checkpoint."""
    relay: str | None = None
    """An endpoint at which other servers can fetch the learner's weights from this one."""
    weights_from: str | None = None
    """Fetch them from that server's --relay, and from the learner only while it is silent."""
    checkpoint: str | None = None
    """Start with this policy (a REF), pinned. With no learner it acts deterministically."""
    encoder: str | None = None
    """Allow a policy that has no ONNX graph to import this encoder, which torch then runs."""
    actor: str | None = None
    """Allow it to import this network of its actor."""
    keep_pin: bool = False
    """Go on with what was last pinned even after a clean end, as a system service should."""
    seed: Seed | None = None
    """The seed of the exploration noise."""
    jpeg: JpegQuality | None = None
    """Send images to the learner as JPEG of this quality."""
