"""The tables behind the help: every command, and the group that each setting belongs to."""

from __future__ import annotations

from typing import NamedTuple

OVERVIEW = """\
usage: robolearn COMMAND [flags]
A real robot learns from its own camera, in real time. Try `robolearn demo`.

Train and evaluate
  demo                  Watch a simulated arm learn from its camera
  train                 Train a policy on a robot or a simulator
  eval                  Measure how well a trained policy does
  status, watch, plot   See a run in the terminal, in a browser, or as curves
  set                   Change a learning rate while a run is training
Set up a robot
  init                  Find the robot and its cameras, and write a config file
  calibrate             Record an arm's joint ranges and home pose
  doctor, bench         Measure the robot's connections, or this machine
  emulate, check        Rehearse without hardware, or test your own robot code
Control a running robot
  arm, pause, stop      Let it move, hold it still, or stop it
  estop                 Stop it at once, in an emergency
  mark                  End the episode as a success or a failure
Teach by demonstration
  record, reward        Record demonstrations, and fit a reward classifier
  data                  Review, import and export episodes
Deploy and scale out
  policy, export        Swap and store policies, or write one as ONNX
  serve, robot, learn   Run the policy server, the robot or the learner alone
  up, keys, sweep       Use several machines, or try many settings on Ray

`robolearn COMMAND --help` shows an example and the main flags."""


class Command(NamedTuple):
    function: str | None  # as module:name in this package; None if a verb must follow
    summary: str
    example: str  # the arguments that follow the command's name
    main_settings: str | None = None  # those in the short help; None shows them all
    groups: str | None = None  # the groups that the short help lists; None lists them all


COMMANDS = {
    "demo": Command(
        "train:demo_command", "Watch a simulated arm learn from its camera", "--seconds 300"
    ),
    "train": Command(
        "train:train_command",
        "Train a policy, by running the robot, the policy server and the learner",
        "runs/first --robot sim-reach --seconds 300",
        "robot algo encoder steps seconds resume pace demos seed device",
    ),
    "eval": Command(
        "evaluate:evaluate_command",
        "Measure a policy. A run is evaluated on the robot that it was trained on",
        "runs/first@best --episodes 20",
        "episodes robot pace seed sample video log",
    ),
    "status": Command(
        "monitor:status_command", "Show how a run is doing, live or finished", "runs/first"
    ),
    "watch": Command(
        "monitor:watch_command", "Serve the dashboard of a run, live or finished", "runs/first"
    ),
    "plot": Command(
        "monitor:plot_command", "Draw the learning curves of runs together", "runs/a runs/b"
    ),
    "set": Command(
        "control:set_command",
        "Change the learning rates, freezes or update-to-data ratio of a running learner",
        "runs/first actor_rate=1e-4",
    ),
    "init": Command(
        "setup:init_command",
        "Find the robot and its cameras, and write a config file",
        "robot.toml",
    ),
    "calibrate": Command(
        "setup:calibrate_command",
        "Record an arm's joint ranges and home pose, with its torque off",
        "--config robot.toml",
        "robot port calibration baud servos",
        groups="",
    ),
    "doctor": Command(
        "setup:doctor_command",
        "Measure the bus, the cameras and the policy, and recommend a control rate",
        "--config robot.toml --picture view.png",
        "robot port camera period picture seconds",
        groups="robot hardware safety cameras rewards learner",
    ),
    "bench": Command(None, "Measure this machine", "update"),
    "bench update": Command(
        "evaluate:bench_command",
        "Measure updates a second, on three stacked 160x90 frames",
        "--device cpu",
        "algo preset device threads precision seconds",
    ),
    "bench latency": Command(
        "evaluate:bench_command",
        "Measure the time from observation to action, beside a bare echo",
        "--seconds 10",
        "algo preset device threads seconds",
    ),
    "bench skill": Command(
        "evaluate:bench_command",
        "Measure the time until ten episodes in a row average a goal",
        "--seeds 0 1 2",
        "robot goal seeds seconds picture algo device",
    ),
    "emulate": Command(
        "setup:emulate_command",
        "Emulate a robot on a pseudo-terminal, to rehearse without hardware",
        "so101 --scene",
        "scene push clutter link servos uncalibrated",
    ),
    "emulate set": Command(
        "setup:emulate_set_command", "Switch the faults of a running emulator", "stalled=3"
    ),
    "check": Command(
        "setup:check_command",
        "Test a Robot class or a client of your own",
        "--robot slider:Slider",
        "robot env_arg port period",
        groups="robot hardware safety cameras",
    ),
    "arm": Command("control:safety_command", "Let robots move", "runs/first"),
    "pause": Command(
        "control:safety_command",
        "Hold robots still. When armed again, they go on from where they are",
        "runs/first",
    ),
    "stop": Command(
        "control:safety_command",
        "Stop robots. When armed again, they start with a reset",
        "runs/first",
    ),
    "estop": Command(
        "control:safety_command", "Stop robots at once, even in the middle of a reset", ""
    ),
    "mark": Command(
        "control:safety_command", "End the episode as a success or a failure", "success"
    ),
    "record": Command(
        "data:record_command",
        "Record demonstrations while you teleoperate the robot",
        "demos --config robot.toml --teleop gamepad",
        "robot episodes teleop leader_port episode_steps dashboard",
    ),
    "reward": Command(
        "data:reward_command",
        "Fit a reward classifier to episodes marked as successes and failures",
        "fit demos failures",
        "output cameras updates held_out classifier_threshold",
    ),
    "data": Command(None, "Review, import and export the episodes of a run", "list demos"),
    "data list": Command("data:list_command", "Show every episode, and how it ended", "demos"),
    "data drop": Command(
        "data:drop_command", "Leave episodes out of learning, checks and exports", "demos 3 7"
    ),
    "data restore": Command("data:drop_command", "Take dropped episodes back", "demos 3"),
    "data check": Command(
        "data:check_command", "Report gaps, repeated frames and saturated actions", "demos"
    ),
    "data import": Command(
        "data:import_command",
        "Make a run from a LeRobot or Minari dataset",
        "recordings/pick demos --config robot.toml",
        "robot like field from_positions resample assume_success",
        groups="dataset robot hardware cameras rewards",
    ),
    "data export": Command(
        "data:export_command",
        "Write a run as a LeRobot or Minari dataset, or as MCAP",
        "demos exported --format lerobot",
    ),
    "policy": Command(
        None,
        "Change the policy of a running server, or store policies by name",
        "save runs/first@best reach-v1",
    ),
    "policy load": Command(
        "policy:server_command",
        "Have a running server act with a policy, and pin it",
        "runs/deployed runs/first@best",
    ),
    "policy pin": Command(
        "policy:server_command", "Keep the policy that is acting now", "runs/first"
    ),
    "policy rollback": Command(
        "policy:server_command", "Pin the policy from before the last change", "runs/first"
    ),
    "policy follow": Command(
        "policy:server_command", "Go back to the learner's newest policy", "runs/first"
    ),
    "policy save": Command(
        "policy:save_command", "Store a policy under a name", "runs/first@best reach-v1"
    ),
    "policy import": Command(
        "policy:import_command",
        "Store a policy file from elsewhere",
        "theirs.safetensors reach-v2",
        "robot crop bgr",
        groups="robot hardware cameras",
    ),
    "policy list": Command("policy:list_command", "List the stored policies", ""),
    "policy show": Command("policy:show_command", "Show a stored policy's details", "reach-v1"),
    "policy rename": Command(
        "policy:rename_command", "Give a stored policy another name", "reach-v1 reach"
    ),
    "policy describe": Command(
        "policy:describe_command", "Replace a stored policy's description", 'reach-v1 "In daylight"'
    ),
    "policy remove": Command("policy:remove_command", "Delete a stored policy", "reach-v1"),
    "export": Command(
        "policy:export_command",
        "Write a policy as one ONNX file, with its preprocessing",
        "runs/first@best --output policy.onnx",
    ),
    "serve": Command(
        "services:serve_command",
        "Run a policy server, for a trained policy or for a learner",
        "runs/first@best",
        "checkpoint listen learner keys watch",
    ),
    "robot": Command(
        "services:robot_command",
        "Run a robot's control loop, with actions from a policy server",
        "--robot sim-reach --seconds 10",
        "robot server run keys seconds steps pace name",
    ),
    "learn": Command(
        "services:learn_command",
        "Run a learner, which trains on the steps that policy servers send",
        "runs/shared --device cuda",
        "algo listen keys device demos seed preset",
    ),
    "up": Command(
        "train:up_command",
        "Run a topology file: this machine's part, or all of it on Ray",
        "launch/one-machine.toml",
    ),
    "keys": Command("services:keys_command", "Make keys for services on several machines", "keys"),
    "sweep": Command(
        "train:sweep_command",
        "Train with several seeds and settings on Ray, and plot them together",
        "sweeps/a --robot sim-reach --steps 5000 --vary n_step=1,5",
        "vary seeds robot algo steps pace address",
    ),
}


def verbs_of(command: str) -> dict[str, Command]:
    """Return the commands that start with this word, by their second word."""
    prefix = f"{command} "
    return {name.removeprefix(prefix): c for name, c in COMMANDS.items() if name.startswith(prefix)}


class Group(NamedTuple):
    title: str
    keys: str
    is_algorithms: bool = False  # its settings are declared by the algorithm that is chosen


# The groups hold names and not models, because the algorithms' models import torch. That lets any
# command recognise any key of a config file. A test keeps them in step with the models.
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
        updates_per_step replay_size recency reward_priority n_step imitation critic_tau encoder_tau
        pessimism actor_every reward_lookahead cached_updates cached_batch_size model_horizon
        model_rate encoder_slowdown target_tau target_every critic_steps
        actor_update lowest_reward absorbing rollout_steps segment_steps max_lag trace_decay epochs
        ratio_clip policy_steps value_epochs target_kl initial_kl_weight hinge_weight reward_clip
        damping solver_steps backtracks replay_ratio truncation trust_region average_tau""",
        is_algorithms=True,
    ),
    "exploration": Group(
        "Exploration noise and entropy",
        """initial_temperature temperature_cap temperature_rate target_entropy entropy_weight
        noise_correlation noise noise_scale noise_reversion""",
        is_algorithms=True,
    ),
    "network": Group(
        "Preprocessing, the encoder, the actor and the critics",
        """encoder actor critic image_size frame_stack action_history crop whiten pretrained
        channels reward_maps landmarks keypoints strides padding width depth layer_norm recurrent
        autoregressive""",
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
        "link scene push clutter model camera_port camera_rate uncalibrated edge hand",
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
