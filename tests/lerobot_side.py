"""LeRobot's own writer and reader. `make lerobot` runs this with a Python that has them.

lerobot_side.py write FOLDER   makes what tests/golden/lerobot-3 holds
lerobot_side.py read FOLDER    prints what its reader finds, as JSON
"""

import json
import os
import sys

import numpy as np

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
LENGTHS, FPS = (12, 9), 30


def pose(episode, frame):
    return np.float32([10 * episode + frame, -30 + frame / 2, 10, 60, 0, 20])


def colour(episode, frame):
    return np.uint8([20 + 15 * frame, 200 - 100 * episode, 60])


def write(dataset_class, folder):
    """As an SO-101's recording is: positions for actions, and no reward."""
    arm = {"dtype": "float32", "shape": (6,), "names": [f"{joint}.pos" for joint in JOINTS]}
    camera = {"shape": (48, 64, 3), "names": ["height", "width", "channels"]}
    features = {
        "action": arm,
        "observation.state": arm,
        "observation.images.wrist": {"dtype": "video", **camera},
        "observation.images.top": {"dtype": "image", **camera},
    }
    dataset = dataset_class.create("local/made", FPS, features, folder, "so101_follower")
    for episode, length in enumerate(LENGTHS):
        for frame in range(length):
            picture = np.tile(colour(episode, frame), (48, 64, 1))
            cameras = {name: picture for name in features if "images" in name}
            joints = {"action": pose(episode, frame + 1), "observation.state": pose(episode, frame)}
            dataset.add_frame({"task": "Turn", **joints, **cameras})
        dataset.save_episode()
    dataset.finalize()


def read(dataset_class, folder):
    dataset, frames = dataset_class("local/made", folder, video_backend="pyav"), []
    for frame in dataset:
        for name in dataset.meta.camera_keys:
            frame[name] = 255 * frame[name].mean((1, 2))
        frames.append({key: np.asarray(value).tolist() for key, value in frame.items()})
    stats = {name: each["mean"].ravel().tolist() for name, each in dataset.meta.stats.items()}
    found = {"fps": dataset.fps, "episodes": dataset.num_episodes, "means": stats}
    print(json.dumps(found | {"frames": frames}))


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    {"write": write, "read": read}[sys.argv[1]](LeRobotDataset, sys.argv[2])
