// Polls the dashboard's routes, and sends the commands of the buttons and keys.

import { showCharts } from "./charts.js";
import { connect, connection, isDisconnected } from "./connection.js";
import { showDisk, showHealth } from "./health.js";
import { byId, showError, fill, get, poll, post, notify } from "./page.js";
import { canPlay, listedUpTo, listEpisodes } from "./playback.js";
import { refreshStep, showRobots, showSource } from "./robot.js";
import { release, teleop } from "./teleop.js";

const KEYS = { " ": "pause", "+": "success", "=": "success", "-": "failure", "x": "redo", "X": "redo" };
const STOPS = ["estop", "pause"];
const SERVER_VERBS = ["load", "pin", "rollback", "follow"];
const SECONDS_TO_LOAD = 65;
let isSwitchingPolicy = false;

async function sendCommand(verb) {
  if (STOPS.includes(verb)) release();
  if (isDisconnected()) return notify(connection.alert, true);
  const isForServer = SERVER_VERBS.includes(verb);
  if (isForServer) isSwitchingPolicy = true;
  enableControls();
  await post({ verb, pid: teleop.pid, ref: byId("policies").value }, isForServer ? SECONDS_TO_LOAD : undefined)
    .then((reply) => notify(reply.text), showError);
  if (isForServer) isSwitchingPolicy = false;
  enableControls();
}

// A stop is worth trying even while the dashboard is silent.
function enableControls() {
  const isLive = connection.state === "live";
  for (const button of document.querySelectorAll("[data-verb], #hold")) {
    const { verb } = button.dataset;
    button.disabled = STOPS.includes(verb) ? isDisconnected() : !isLive || (isSwitchingPolicy && SERVER_VERBS.includes(verb));
  }
  byId("play").disabled = !isLive || !canPlay();
  if (!isLive) {
    teleop.size = 0;
    release();
  }
}

async function refreshHistory() {
  try {
    const { charts, episodes, count, is_complete, disk } = await get(`history?up_to=${listedUpTo()}`);
    showCharts(charts);
    listEpisodes(episodes, count);
    showDisk(disk);
    byId("loading").textContent = is_complete ? "over steps" : "over steps; the newest are still being read";
  } catch (error) {
    if (error.status === 400) byId("loading").textContent = `is out of date: ${error.message}`;
  }
  enableControls();
}

async function refreshPolicies() {
  fill(byId("policies"), (await get("policies")).map(({ name, ref }) => [name, ref]));
}

function onKey(event) {
  const isStop = event.key === "Escape" || (event.key === " " && event.target === byId("estop"));
  const isForOthers = event.ctrlKey || event.metaKey || byId("robot").hidden;
  const verb = isStop ? "estop" : !isForOthers && KEYS[event.key];
  if (!verb) return;
  event.preventDefault(); // on release too, or Space would also sendCommand the button that has the focus
  if (event.type === "keydown" && !event.repeat) sendCommand(verb);
}

// The second half of a double click would mark the next episode, or roll back twice.
for (const button of document.querySelectorAll("[data-verb]")) {
  const { verb } = button.dataset;
  button.onclick = (event) => (event.detail < 2 || STOPS.includes(verb)) && sendCommand(verb);
}
byId("estop").onpointerdown = () => sendCommand("estop"); // a finger that slides off still stops
byId("episodes").addEventListener("change", enableControls);
byId("up-to").onchange = refreshHistory;
addEventListener("click", (event) => event.target.closest("button")?.blur()); // or Enter would arm again
addEventListener("keydown", onKey);
addEventListener("keyup", onKey);

connect(
  (status) => {
    showHealth(status);
    showRobots(status);
  },
  () => {
    showSource();
    enableControls();
  },
  refreshHistory,
);
poll(100, refreshStep);
poll(2000, async () => isDisconnected() || refreshHistory());
poll(2000, async () => isDisconnected() || refreshPolicies());
