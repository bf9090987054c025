// Plays a stored episode at the robot's own speed.

import { brief, byId, complain, fill, get } from "./page.js";
import { showActions, showCameras } from "./step.js";

const SHORTEST_FRAME = 0.03; // s
let film, timer;

export function listEpisodes(episodes) {
  const describe = (episode) => [
    `${episode.number}: return ${brief(episode.return)}`,
    `${episode.length} steps`,
    episode.success && "success",
    episode.assisted_steps && `${episode.assisted_steps} steered`,
  ].filter(Boolean).join(", ");
  fill(byId("episodes"), episodes.reverse().map((episode) => [describe(episode), episode.number]));
  byId("play").disabled = !episodes.length;
}

function show(index) {
  const step = film.steps[index];
  byId("position").value = index;
  byId("moment").textContent = `step ${step.index}, ${step.index ? step.source : "after the reset"}, return ${brief(step.earned)}`;
  showCameras(byId("film"), step.cameras);
  showActions(byId("filmed"), film.actions, step.applied);
}

async function play() {
  byId("episodes").dataset.chosen = byId("episodes").value;
  film = await get(`episode/${byId("episodes").value}`);
  const [began, last] = [performance.now(), film.steps.length - 1];
  byId("position").max = last;
  clearInterval(timer);
  timer = setInterval(() => {
    const index = Math.min(last, Math.floor((performance.now() - began) / 1000 / film.period));
    show(index);
    if (index === last) clearInterval(timer);
  }, 1000 * Math.max(film.period, SHORTEST_FRAME));
}

byId("play").onclick = () => play().catch(complain);
byId("position").oninput = (event) => {
  clearInterval(timer);
  if (film) show(Number(event.target.value));
};
