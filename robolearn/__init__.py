"""A real robot learns from its own camera, in real time.

The names below are the whole public Python surface; docs/robots.md shows how to use them.
"""

from robolearn.core.limits import Limits
from robolearn.core.robot import Reading, Robot
from robolearn.core.spec import Box, Discrete, Image, Spec

__version__ = "0.1.0"
__all__ = ["Box", "Discrete", "Image", "Limits", "Reading", "Robot", "Spec"]
