// Lists the stored episodes, and plays one at the robot's own speed.

import { formatNumber, byId, showError, count, fill, get } from "./page.js";
import { showActions, showCameras } from "./step.js";

const SHORTEST_FRAME = 0.03; // s
const OUTCOMES = { success: "success", failure: "no success", cut: "cut" };
let [listed, playback, timer, requests] = [[], null, null, 0];

const chosen = () => listed.find((episode) => episode.key === byId("episodes").value);
export const canPlay = () => Boolean(chosen()?.stored);
export const listedUpTo = () => (byId("up-to").value.match(/^[0-9]{1,9}$/) ?? [0])[0];

function describe(episode) {
  const outcome = OUTCOMES[episode.outcome];
  const isRedundant = !episode.end_reason || [episode.outcome, "cut short", "unfinished"].includes(episode.end_reason);
  return [
    `${episode.number}: ${episode.dropped ? "dropped, " : ""}return ${formatNumber(episode.return)}`,
    `${episode.length} steps`,
    episode.assisted_steps && `${episode.assisted_steps} teleoperated`,
    episode.outcome === "open" ? "under way" : outcome,
    !isRedundant && `ended by ${episode.end_reason}`,
  ].filter(Boolean).join(", ");
}

export function listEpisodes(episodes, total) {
  listed = episodes.reverse();
  const first = listed.find((episode) => episode.outcome !== "open") ?? listed[0];
  fill(byId("episodes"), listed.map((episode) => [describe(episode), episode.key]), first?.key);
  const where = listed[0]?.stored === false ? "completed, whose steps are not kept on this machine" : "stored";
  byId("count").textContent = `${count(total)} ${where}`;
  byId("older").hidden = !listed[0]?.stored || (total <= listed.length && !byId("up-to").value);
}

function show(index) {
  const step = playback.steps[index];
  byId("position").value = index;
  byId("moment").textContent = `step ${step.index}, ${step.index ? step.source : "after the reset"}, return ${formatNumber(step.return)}`;
  showCameras(byId("film"), step);
  showActions(byId("filmed"), playback.actions, step.applied);
}

// This also discards an episode that is still loading.
function clear() {
  [playback, requests] = [null, requests + 1];
  clearInterval(timer);
  byId("position").max = 0;
  byId("showing").textContent = byId("moment").textContent = "";
  showCameras(byId("film"), {});
  showActions(byId("filmed"), []);
}

async function play() {
  const { key, number } = chosen();
  byId("episodes").dataset.chosen = key;
  clear();
  const request = requests;
  const arrived = await get(`episode/${number}`);
  if (request !== requests) return;
  playback = arrived;
  const [began, last] = [performance.now(), playback.steps.length - 1];
  byId("showing").textContent = `Episode ${describe(playback.episode)}`;
  byId("position").max = last;
  show(0);
  timer = setInterval(() => {
    const index = Math.min(last, Math.floor((performance.now() - began) / 1000 / playback.period));
    show(index);
    if (index === last) clearInterval(timer);
  }, 1000 * Math.max(playback.period, SHORTEST_FRAME));
}

byId("play").onclick = () => play().catch(showError);
byId("episodes").onchange = clear;
byId("position").oninput = (event) => {
  clearInterval(timer);
  if (playback) show(Number(event.target.value));
};
