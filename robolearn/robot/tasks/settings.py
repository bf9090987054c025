"""Settings of a task."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from robolearn.core.settings import AS_WORDS, Count, Numbers, Positive, Settings, Share, Weight

Level = Annotated[int, Field(ge=0, le=255)]
Reset = Literal["home", "random", "wait", "none"]


class TaskSettings(Settings):
    colour: Annotated[list[Level], Field(min_length=3, max_length=3)] | None = None
    """Reward getting this colour large and central in the picture: red, green, blue, to 255."""
    colour_camera: str | None = None
    """The camera to look for it in. The default is the first by name."""
    colour_tolerance: Share = 0.2
    """How far a pixel's shares of red, green and blue may be from the colour's."""
    colour_share: Share = 0.1
    """The share of the picture that the colour must fill, at its centre, for the full reward."""
    joint_goal: Numbers | None = None
    """Reward being near these positions, one for each of the joints that the policy moves."""
    tip_goal: Annotated[list[float], Field(min_length=3, max_length=3)] | None = None
    """Reward the tip for being near this x, y and z, in metres."""
    goal_tolerance: Positive | None = None
    """How near counts as a success. The default is 2 cm, or 2% of the widest joint's range."""
    key_reward: bool = False
    """Let the keys s and f, or `robolearn mark`, end an episode as a success or a failure."""
    success_reward: float = 1.0
    """What the step earns, on top, with which a success ends the episode."""
    success_ends: bool = False
    """End the episode at a success that the robot senses itself."""
    classifier: str | None = None
    """A file from `robolearn reward fit`. The episode ends as a success when that sees one."""
    classifier_frames: Count = 3
    """How many frames in a row it must take for a success."""
    classifier_threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    """How sure it must be of each. The default is the one that was fitted with it."""
    action_penalty: Weight = 0.0
    """The cost of moving at full speed for a step."""
    change_penalty: Weight = 0.0
    """The cost of changing every action by half of its range from one step to the next."""
    reset: Annotated[list[Reset], AS_WORDS, Field(min_length=1)] | None = None
    """How episodes start. Add wait to hold until `arm`. The default is home, if there is one."""
    reset_spread: Share = 0.1
    """How far from home a random pose may be, as a share of each joint's range."""
    reward_function: str | None = None
    """Your module:function(observation, action, reward), which returns the reward."""
    success_function: str | None = None
    """Your module:function(observation), which returns whether the task is done."""
    end_function: str | None = None
    """Your module:function(observation, steps), which returns whether time is up."""
    reset_function: str | None = None
    """Your module:function(move_to, rng), which makes the reset by calling move_to(pose)."""
    screen: Literal["reach", "track"] | None = None
    """Serve a page for a monitor, with a disc of --colour that stands still or drifts."""
    screen_port: Annotated[int, Field(ge=0, le=65535)] = 7543
    """The loopback port of that page."""
