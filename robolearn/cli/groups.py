"""Sort every setting into one group, for `--help GROUP` and for the reference page.

The groups hold names and not models, because the algorithms' models import torch. That lets any
command recognise any key of a config file. A test keeps them in step with the models.
"""

from __future__ import annotations

from typing import NamedTuple


class Group(NamedTuple):
    title: str
    keys: str
    is_algorithms: bool = False  # its settings are declared by the algorithm that is chosen


GROUPS = {
    "run": Group(
        "The length of a run, its seed and what it keeps",
        """steps seconds episodes seed resume accept_changes checkpoint_seconds checkpoint_steps
        keep_checkpoints log_gb""",
    ),
    "robot": Group(
        "The robot or simulator, and its control rate",
        "robot env_arg robots name pace period deadline targets",
    ),
    "hardware": Group(
        "The connection to the hardware, and what an action moves",
        "port baud host servos calibration joints move_tip control positions home",
    ),
    "safety": Group(
        "Limits on motion, and when the robot stops itself",
        """hardware max_speed max_change min_position max_position workspace max_load
        max_temperature max_sensor_age watchdog""",
    ),
    "cameras": Group(
        "Cameras and rendered frames",
        "camera camera_crop camera_size camera_repeats render render_size",
    ),
    "rewards": Group(
        "The reward, and what counts as a success",
        """colour colour_camera colour_tolerance colour_share joint_goal tip_goal goal_tolerance
        key_reward classifier classifier_frames classifier_threshold reward_function
        success_function success_ends success_reward action_penalty change_penalty screen
        screen_port""",
    ),
    "resets": Group(
        "How episodes start and end",
        "episode_steps end_function reset reset_spread reset_option reset_function",
    ),
    "teleop": Group(
        "Teleoperation, for demonstrations and interventions",
        "teleop gamepad_axes leader_port leader_calibration",
    ),
    "learner": Group(
        "The choice of algorithm, its demonstrations and where it computes",
        "algo preset demos device threads precision schedule team_size team_rank team_folder",
    ),
    "algorithm": Group(
        "The algorithm's hyperparameters",
        """batch_size discount warmup_steps scale_rewards actor_rate critic_rate encoder_rate
        rate_decay gradient_clip weight_decay critic_decay freeze_actor freeze_critic
        updates_per_step replay_size recency n_step imitation critic_tau encoder_tau encoder_delay
        actor_every bold_updates wary_actor forecast_width target_tau target_every critic_steps
        actor_update lowest_reward absorbing rollout_steps segment_steps max_lag trace_decay epochs
        ratio_clip policy_steps value_epochs target_kl initial_kl_weight hinge_weight reward_clip
        damping solver_steps backtracks replay_ratio truncation trust_region average_tau""",
        is_algorithms=True,
    ),
    "exploration": Group(
        "Exploration noise and entropy",
        """initial_temperature temperature_rate target_entropy entropy_weight noise_correlation
        noise noise_scale noise_reversion""",
        is_algorithms=True,
    ),
    "network": Group(
        "Preprocessing, the encoder, the actor and the critics",
        """encoder actor critic image_size frame_stack action_history crop whiten pretrained
        keypoints channels strides padding width depth layer_norm recurrent autoregressive""",
        is_algorithms=True,
    ),
    "image-reward": Group(
        "A reward that is learned from target images",
        """reward reward_camera target_camera conditioned discriminator_rate discriminator_updates
        discriminator_replay gradient_penalty""",
        is_algorithms=True,
    ),
    "monitoring": Group(
        "The dashboard, curves and pictures", "dashboard quiet tensorboard eval_episodes picture"
    ),
    "evaluation": Group(
        "How a policy is evaluated",
        "sample success_return video log parameter_noise noise_distance follow",
    ),
    "server": Group(
        "Which policy the server acts with", "checkpoint watch keep_pin policy_lag outbox_gb"
    ),
    "connections": Group(
        "How the robot, the server and the learner reach each other",
        "listen server learner run relay weights_from keys insecure jpeg",
    ),
    "trials": Group(
        "Repeated runs, in a sweep or a benchmark", "vary seeds goal address cpus gpus"
    ),
    "classifier": Group(
        "Fitting a reward classifier",
        "output cameras updates held_out success_seconds unsure_seconds",
    ),
    "dataset": Group(
        "How imported data maps onto the robot",
        """like field scale offset units dataset_calibration fps reorder resample resample_actions
        from_positions assume_success bgr""",
    ),
    "emulator": Group(
        "The emulated device and its scene",
        "link scene push model camera_port camera_rate uncalibrated edge hand",
    ),
    "faults": Group(
        "Faults that an emulator can show",
        """latency fragments corrupt unplugged odd_layout silent stalled overloaded overheated cliff
        frozen""",
    ),
}

# In the order of the table, which is the order of the help.
GROUP_OF = {key: name for name, group in GROUPS.items() for key in group.keys.split()}
ALGORITHM_KEYS = {key for key, name in GROUP_OF.items() if GROUPS[name].is_algorithms}


def grouped(keys: list[str]) -> dict[str, list[str]]:
    """Return the keys by group. Those that are in none belong to a user's own algorithm."""
    found: dict[str, list[str]] = {name: [] for name in GROUPS}
    for key in [*filter(keys.__contains__, GROUP_OF), *(k for k in keys if k not in GROUP_OF)]:
        found[GROUP_OF.get(key, "algorithm")].append(key)
    return {name: members for name, members in found.items() if members}
