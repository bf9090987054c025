"""The table of commands, with what the short help of each one shows."""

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
        "evaluate:bench_update_command",
        "Measure updates a second, on three stacked 160x90 frames",
        "--device cpu",
        "algo preset device threads precision seconds",
    ),
    "bench latency": Command(
        "evaluate:bench_latency_command",
        "Measure the time from observation to action, beside a bare echo",
        "--seconds 10",
        "algo preset device threads seconds",
    ),
    "bench skill": Command(
        "evaluate:bench_skill_command",
        "Measure the time until ten episodes in a row average a goal",
        "--seeds 0 1 2",
        "robot goal seeds seconds picture algo device",
    ),
    "emulate": Command(
        "setup:emulate_command",
        "Emulate a robot on a pseudo-terminal, to rehearse without hardware",
        "so101 --scene",
        "scene push link servos uncalibrated",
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
        "cluster:up_command",
        "Run a topology file: this machine's part, or all of it on Ray",
        "launch/one-machine.toml",
    ),
    "keys": Command("services:keys_command", "Make keys for services on several machines", "keys"),
    "sweep": Command(
        "cluster:sweep_command",
        "Train with several seeds and settings on Ray, and plot them together",
        "sweeps/a --robot sim-reach --steps 5000 --vary n_step=1,5",
        "vary seeds robot algo steps pace address",
    ),
}


def verbs_of(command: str) -> dict[str, Command]:
    """Return the commands that start with this word, by their second word."""
    prefix = f"{command} "
    return {name.removeprefix(prefix): c for name, c in COMMANDS.items() if name.startswith(prefix)}
