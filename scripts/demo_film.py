"""Film a run of `robolearn demo` for the README: its camera, beside its learning curve.

python scripts/demo_film.py RUN docs/demo.gif
"""

import sys

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageFilter

from robolearn.data.episodes import read_episodes
from robolearn.data.run import Run
from robolearn.robot.simulators import Reach
from robolearn.telemetry.events import Tail

EPISODES_SHOWN, EVERY = 7, 4  # every fourth frame, so the film runs at twice the robot's speed
EXACT_COLOURS = "ffffff 000000 999999 1f77b4 d62228"  # the chart's, and the disc's


def main(run: Run, output: str) -> None:
    events = list(Tail(run.events).episodes())
    episodes = [steps for steps in read_episodes(run) if steps[-1].is_last][: len(events)]
    seconds, returns = ([event[key] for event in events] for key in ("seconds", "return"))

    figure = Figure(figsize=(7.6, 2.6), dpi=100, layout="constrained")
    canvas, (camera, curve) = FigureCanvasAgg(figure), figure.subplots(1, 2)
    picture = camera.imshow(episodes[0][0].observation["image"])
    camera.set_axis_off()
    [line] = curve.plot(seconds, returns, ".-")
    curve.axhline(Reach.skilled_return, color="grey", linestyle="--", linewidth=1)
    curve.set(xlabel="seconds of real time", ylabel="return", xlim=(0, None))
    curve.set_autoscale_on(False)

    frames = []
    for index in np.linspace(0, len(episodes) - 1, EPISODES_SHOWN).round().astype(int):
        line.set_data(seconds[: index + 1], returns[: index + 1])
        camera.set_title(f"The wrist camera in episode {index + 1}", size=11)
        for step in episodes[index][::EVERY]:
            # Smoothing takes out the camera's noise, and with it most of the file.
            seen = Image.fromarray(step.observation["image"]).filter(ImageFilter.MedianFilter(5))
            picture.set_data(seen)
            canvas.draw()
            frames.append(Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB"))
    common = Image.fromarray(np.vstack(frames[::8])).quantize(40).getpalette() or []
    palette = Image.new("P", (1, 1))
    palette.putpalette(bytes.fromhex(EXACT_COLOURS) + bytes(common))
    frames = [frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    milliseconds = round(500 * EVERY * Reach.spec.period)
    frames[0].save(output, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)


if __name__ == "__main__":
    main(Run(sys.argv[1]), sys.argv[2])
