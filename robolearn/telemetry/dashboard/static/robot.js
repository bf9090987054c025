// The live preview of the chosen robot. It is marked as stale when steps stop arriving.

import { connection } from "./connection.js";
import { isFine, robotsOf } from "./health.js";
import { byId, fill, get } from "./page.js";
import { axisButton, release, teleop } from "./teleop.js";
import { showActions, showCameras } from "./step.js";

const SOURCES = { policy: "the policy drives", human: "a person teleoperates", fallback: "no answer in time" };
const LONGEST_GAP = 1.5; // s, or three periods
let [robots, chosen, isRecording, isShown] = [[], -1, false, false];
let seen = null; // { key, step, period, at }

// A robot on this machine keeps its key while it has no server, and so no session.
function keyOf(robot) {
  const pid = robot?.process || robot?.pid;
  return pid ? `${robot.name} ${pid}` : robot?.session ?? robot?.name;
}

export function showRobots(status) {
  const which = byId("which");
  [robots, isRecording] = [robotsOf(status), status.recording];
  isShown = status.running || robots.length > 0;
  if (robots.length === 1) delete which.dataset.chosen;
  fill(which, robots.map((robot) => [robot.name, keyOf(robot)]));
  if (status.robots.length > 1) which.dataset.chosen ??= which.value; // the order changes as robots come and go
  which.hidden = robots.length < 2;
  chosen = robots.findIndex((robot) => keyOf(robot) === which.value);
  const pid = robots[chosen]?.pid ?? 0;
  if (pid !== teleop.pid) release();
  teleop.pid = pid;
  if (!isShown) teleop.size = 0;
  if (seen && robots.length && seen.key !== which.value) {
    seen = null;
    showCameras(byId("cameras"), {});
  }
  byId("robot").hidden = !isShown;
  byId("redo").hidden = !isRecording;
}

export async function refreshStep() {
  const key = keyOf(robots[chosen]);
  if (connection.state !== "live" || !key) return;
  const { actions = [], can_teleoperate, step, network_inputs: networkInputs, period } = await get(`live/${chosen}`, 5);
  if (!actions.length || key !== keyOf(robots[chosen])) return;
  teleop.size = can_teleoperate ? actions.length : 0;
  showActions(byId("actions"), actions, step?.applied, teleop.size ? axisButton : undefined);
  if (!step) return;
  showCameras(byId("cameras"), step, networkInputs);
  const isNew = step.episode !== seen?.step.episode || step.index !== seen.step.index;
  if (isNew) seen = { key, step, period, at: performance.now() };
  showSource();
}

function whyStale() {
  const robot = robots[chosen];
  if (connection.state !== "live") return "out of date";
  if (!robot) return robots.length ? "the chosen robot has left" : "no robot is connected";
  if (!isFine(robot)) return robot.state;
  if (!seen) return "no step yet";
  const gap = (performance.now() - seen.at) / 1000;
  return gap > Math.max(LONGEST_GAP, 3 * seen.period) ? `no new step for ${Math.round(gap)} s` : null;
}

function describe({ index, source, end_reason }) {
  if (end_reason) return `ended by ${end_reason}`;
  if (!index) return "beginning";
  return isRecording && source === "policy" ? "holding still" : SOURCES[source];
}

export function showSource() {
  const why = whyStale();
  const where = seen && `step ${seen.step.index}`;
  const text = why ? `${why}${seen ? `; last seen at ${where}` : ""}` : `${where}: ${describe(seen.step)}`;
  Object.assign(byId("source"), { textContent: isShown ? text : "", className: why ? "" : seen.step.source });
  byId("robot").classList.toggle("stale", Boolean(why));
}
