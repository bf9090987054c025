// Asks for news at a steady pace, and hands the buttons' and keys' orders on.

import { showCharts } from "./charts.js";
import { connect, connection, isCutOff } from "./connection.js";
import { showDisk, showHealth } from "./health.js";
import { byId, complain, fill, get, poll, post, tell } from "./page.js";
import { canPlay, listedUpTo, listEpisodes } from "./playback.js";
import { refreshStep, showRobots, showSource } from "./robot.js";
import { letGo, steering } from "./steering.js";

const KEYS = { " ": "pause", "+": "success", "=": "success", "-": "failure", "x": "redo", "X": "redo" };
const STOPS = ["estop", "pause"];
const FOR_THE_SERVER = ["load", "pin", "rollback", "follow"];
const SECONDS_TO_LOAD = 65;
let isSwitchingPolicy = false;

async function press(verb) {
  if (STOPS.includes(verb)) letGo();
  if (isCutOff()) return tell(connection.alert, true);
  const isForServer = FOR_THE_SERVER.includes(verb);
  if (isForServer) isSwitchingPolicy = true;
  enableControls();
  await post({ verb, pid: steering.pid, ref: byId("policies").value }, isForServer ? SECONDS_TO_LOAD : undefined)
    .then((reply) => tell(reply.text), complain);
  if (isForServer) isSwitchingPolicy = false;
  enableControls();
}

// A stop is worth trying even while the dashboard is silent.
function enableControls() {
  const isLive = connection.state === "live";
  for (const button of document.querySelectorAll("[data-verb], #hold")) {
    const { verb } = button.dataset;
    button.disabled = STOPS.includes(verb) ? isCutOff() : !isLive || (isSwitchingPolicy && FOR_THE_SERVER.includes(verb));
  }
  byId("play").disabled = !isLive || !canPlay();
  if (!isLive) {
    steering.size = 0;
    letGo();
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
  event.preventDefault(); // on release too, or Space would also press the button that has the focus
  if (event.type === "keydown" && !event.repeat) press(verb);
}

// The second half of a double click would mark the next episode, or roll back twice.
for (const button of document.querySelectorAll("[data-verb]")) {
  const { verb } = button.dataset;
  button.onclick = (event) => (event.detail < 2 || STOPS.includes(verb)) && press(verb);
}
byId("estop").onpointerdown = () => press("estop"); // a finger that slides off still stops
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
poll(2000, async () => isCutOff() || refreshHistory());
poll(2000, async () => isCutOff() || refreshPolicies());
