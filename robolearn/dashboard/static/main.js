// Asks for news at a steady pace, and hands the buttons' orders on.

import { showCharts } from "./charts.js";
import { showHealth, showState } from "./health.js";
import { byId, complain, fill, get, poll, post, tell } from "./page.js";
import { listEpisodes } from "./playback.js";
import { handle, letGo, steering } from "./steering.js";
import { showActions, showCameras } from "./step.js";

const KEYS = { "Escape": "estop", " ": "pause", "+": "success", "=": "success", "-": "failure", "x": "redo" };
const SOURCES = { policy: "the policy drives", human: "a person steers", fallback: "no answer in time" };
let status = { robots: [] };

function press(verb) {
  if (verb === "estop" || verb === "pause") letGo();
  post({ verb, pid: steering.pid, ref: byId("policies").value }).then((reply) => tell(reply.text), complain);
}

async function refreshStatus() {
  status = await get("status");
  document.title = `${status.name} · robolearn`;
  byId("name").textContent = status.name;
  showHealth(status);
  fill(byId("which"), status.robots.map((robot, index) => [robot.name, index]));
  byId("which").hidden = status.robots.length < 2;
  byId("robot").hidden = !status.running;
  byId("redo").hidden = !status.recording;
  const pid = status.robots[byId("which").value]?.pid ?? 0;
  if (pid !== steering.pid) letGo();
  steering.pid = pid;
  for (const button of document.querySelectorAll("[data-verb], #hold")) button.disabled = !status.may_control;
  if (status.running && !status.may_control) tell("To use the controls, open the link that `robolearn status` prints.");
}

async function refreshLive() {
  if (!status.robots.length) return;
  const { actions = [], can_steer, step, seen } = await get(`live/${byId("which").value}`);
  if (!actions.length) return;
  steering.size = can_steer && status.may_control ? actions.length : 0;
  showActions(byId("actions"), actions, step?.applied, steering.size ? handle : undefined);
  if (!step) return;
  showCameras(byId("cameras"), step.cameras, seen);
  const who = status.recording && step.source === "policy" ? "holding still" : SOURCES[step.source];
  Object.assign(byId("source"), { textContent: `episode ${step.episode}, step ${step.index}: ${who}`, className: step.source });
}

async function refreshHistory() {
  const { charts, episodes, policies } = await get("history");
  showCharts(charts);
  listEpisodes(episodes);
  fill(byId("policies"), policies.map(({ name, ref }) => [name, ref]));
}

for (const button of document.querySelectorAll("[data-verb]")) button.onclick = () => press(button.dataset.verb);
byId("estop").onpointerdown = () => press("estop"); // a finger that slides off still stops
addEventListener("click", (event) => event.target.closest("button")?.blur()); // or Enter would arm again
addEventListener("keydown", (event) => {
  const verb = KEYS[event.key === "X" ? "x" : event.key];
  if (!verb || event.ctrlKey || event.metaKey || !status.running) return;
  event.preventDefault();
  if (!event.repeat) press(verb);
});

poll(500, refreshStatus, (error) => showState(error instanceof TypeError ? "no connection" : error.message, "bad"));
poll(100, refreshLive);
poll(2000, refreshHistory);
