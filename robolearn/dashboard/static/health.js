// The figures, findings and states of `robolearn status`.

import { brief, byId, make } from "./page.js";

const FINE = ["running", "connected"];
const count = (number) => number.toLocaleString("en");
const known = (value, show) => (value === null || value === undefined ? "–" : show(value));

export function showState(text, mood) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${mood}` });
}

export function showHealth(status) {
  const held = status.robots.find((robot) => !FINE.includes(robot.state));
  if (!status.running) showState("not running", "");
  else if (held) showState(held.state, "bad");
  else if (status.waiting_for) showState(`waiting for ${status.waiting_for}`, "");
  else showState(status.recording ? "recording" : "running", "good");

  byId("findings").hidden = !status.findings.length;
  byId("findings").replaceChildren(...status.findings.map((finding) => make("li", "", `${finding.text}.`)));
  byId("policy").hidden = !status.policy;
  byId("driving").textContent = `${status.pinned ? "Pinned:" : "Following"} ${status.policy?.split("/").at(-1)}, version ${status.policy_version}`;
  showFigures(status);
  showLatencies(status.latency_counts ?? [], status.edges);
  showServices(status);
  showRobots(status.robots);
}

function showFigures(status) {
  const figures = {
    "return": known(status.mean_return, brief),
    "unassisted": known(status.unassisted_success, (share) => `${Math.round(100 * share)}%`),
    "episodes": count(status.episodes),
    "steps": count(status.steps),
    "steps a second": brief(status.steps_per_second),
    "missed deadlines": count(status.missed_deadlines),
    "updates": count(status.updates),
    "updates a second": brief(status.updates_per_second),
    "policy age": known(status.policy_age, (age) => `${age.toFixed(1)} s`),
    "latency, median": known(status.latency_ms, (latency) => `${brief(latency.median)} ms`),
    "latency, p99": known(status.latency_ms, (latency) => `${brief(latency.p99)} ms`),
  };
  const tile = ([name, value]) => make("div", "", make("dt", "", name), make("dd", "", value));
  byId("figures").replaceChildren(...Object.entries(figures).map(tile));
}

function showLatencies(counts, edges) {
  byId("latency").replaceChildren(...counts.map((number, index) => {
    const bar = make("i");
    bar.style.height = `${Math.ceil((42 * number) / Math.max(1, ...counts))}px`;
    return Object.assign(make("div", "", bar, index < edges.length ? `≤${edges[index]}` : "more"), { title: `${number} answers` });
  }));
}

function showServices(status) {
  const services = status.recording ? { recorder: "serve" } : { server: "serve", learner: "learn" };
  const placed = status.parts.map(({ name, node, state }) => [`${name}: ${state} on ${node}`, state === "running" ? "good" : "bad"]);
  const pills = placed.length ? placed : Object.entries(services).map(([name, role]) =>
    status.pids[role].length ? [`${name}: running`, "good"] : [`${name}: not running here`, ""]);
  byId("services").replaceChildren(...pills.map(([text, mood]) => make("li", `pill ${mood}`, text)));
}

function showRobots(robots) {
  const row = (robot) => make("tr", FINE.includes(robot.state) ? "" : "bad", ...[
    robot.name, robot.state, count(robot.steps), count(robot.missed_deadlines), known(robot.last_return, brief),
  ].map((cell) => make("td", "", cell)));
  byId("fleet").hidden = !robots.length;
  byId("robots").replaceChildren(...robots.map(row));
}
