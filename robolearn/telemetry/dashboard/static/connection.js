// Polls the run's status, and warns when this page is out of date or cannot stop the robot.

import { showState } from "./health.js";
import { byId, get, setClock } from "./page.js";

const STALE_AFTER = 3000; // ms
const HIDDEN_INTERVAL = 1200; // ms; a hidden tab still has to hear of the end
const TAB = Math.random().toString(36).slice(2);
const INSTEAD = "Use the terminal's keys, `robolearn estop` or the power switch.";
const NEW_LINK = "Open the whole link that `robolearn status` prints.";

// `state` is "connecting", "live" or "silent", or permanently "closed" or "refused".
export const connection = { state: "connecting", alert: "" };
export const isDisconnected = () => ["closed", "refused"].includes(connection.state);

let [lastReplyAt, lastRequestAt, isRequesting, first] = [performance.now(), 0, false, null];

function setConnection(state, alert = "", severity = "bad") {
  Object.assign(connection, { state, alert });
  document.body.classList.toggle("outdated", state !== "live" && severity === "bad");
  if (byId("alert").textContent !== alert) byId("alert").textContent = alert;
  Object.assign(byId("alert"), { hidden: !alert, className: severity });
}

function disconnect(state, label, alert) {
  setConnection(state, alert);
  showState(label, "bad");
  byId("when").textContent = "Out of date";
  document.querySelector("main").hidden = !first;
}

function refused() {
  if (!first) disconnect("refused", "no token", `This page needs this dashboard's token to show the run or stop the robot. ${NEW_LINK}`);
  else disconnect("refused", "another run", `Another run, or a new start of this one, has this address. This page can no longer stop the robot. ${NEW_LINK}`);
}

function close(status, show) {
  const { failure } = status.closing;
  if (!failure && !["ending", "not running"].includes(status.state)) {
    disconnect("closed", "dashboard closed", `This dashboard has closed, and the run goes on. This page can no longer stop the robot. ${INSTEAD}`);
    return;
  }
  setConnection("closed", `${failure ? `The run has failed: ${failure}.` : "The run has ended."} This page can no longer stop a robot.`, "");
  show({
    ...status, running: false, state: failure ? "failed" : "ended", services: { serve: "not running", learn: "not running" },
    robots: [], unconnected_robots: [], parts: [], policy: null, policy_age: null, steps_per_second: 0, updates_per_second: 0,
  });
  if (failure) showState("failed", "bad");
}

const leave = () => get(`leave?tab=${TAB}`, 5, { keepalive: true }).catch(() => {});

async function refresh(show, beforeClosing) {
  const status = await get(`status?tab=${TAB}`, 5);
  if (isDisconnected()) return leave();
  if ((first ??= status).id !== status.id) return location.reload(); // another run has taken the folder
  lastReplyAt = performance.now();
  setClock(status.clock);
  document.querySelector("main").hidden = false;
  if (status.closing) {
    close(status, show);
    return beforeClosing().finally(leave);
  }
  setConnection("live", status.reaches_all_robots ? "" : "A robot of this run is on another machine, where this page cannot stop it. Keep that machine's terminal or the power switch within reach.");
  show(status);
}

// `show` gets each status, and `onTick` is called twice a second whatever happens.
export function connect(show, onTick, beforeClosing) {
  new Worker("ticker.js").onmessage = () => {
    const now = performance.now();
    if (!isDisconnected() && now - lastReplyAt > STALE_AFTER) {
      disconnect("silent", "no connection", `The dashboard has not answered for ${Math.round((now - lastReplyAt) / 1000)} s. What you see is out of date, and this page cannot stop the robot. ${INSTEAD}`);
    }
    onTick();
    if (isRequesting || connection.state === "refused" || (document.hidden && now - lastRequestAt < HIDDEN_INTERVAL)) return;
    [isRequesting, lastRequestAt] = [true, now];
    refresh(show, beforeClosing)
      .catch((error) => error.status === 403 && refused())
      .finally(() => {
        isRequesting = false;
        onTick();
      });
  };
  addEventListener("pagehide", leave);
}
