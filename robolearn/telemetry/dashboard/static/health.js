// Shows the metrics, diagnostics and states of `robolearn status`.

import { formatNumber, byId, count, orDash, make } from "./page.js";

export const isFine = (robot) => ["running", "connected"].includes(robot.state);
export const robotsOf = (status) => [...status.robots, ...status.unconnected_robots];

export function showState(text, severity) {
  Object.assign(byId("state"), { textContent: text, className: `pill ${severity}` });
  document.title = `${text} · ${byId("name").textContent}`;
}

export function showHealth(status) {
  const robots = robotsOf(status);
  const isNormal = robots.every((robot) => isFine(robot) || robot.state.startsWith("waiting")) && !/ is not /.test(status.state);
  byId("name").textContent = status.name;
  if (status.state === "running") showState(status.recording ? "recording" : "running", "good");
  else showState(status.state, isNormal ? "" : "bad");

  byId("when").textContent = !status.running ? "At the end" : isServed(status) ? "Now" : "When the server last reported";
  byId("findings").hidden = !status.findings.length;
  byId("findings").replaceChildren(...status.findings.map((finding) => make("li", "", `${finding.text}.`)));
  byId("policy").hidden = !status.policy;
  byId("driving").textContent = orDash(status.policy, (name) =>
    `${status.pinned ? "Pinned:" : "Following"} ${name.split("/").at(-1)}, version ${status.policy_version}`);
  byId("endings").textContent = status.end_reasons.length ? `The last episode ended by: ${status.end_reasons.at(-1)}` : "";
  showMetrics(status);
  showLatencies(status.latency_counts ?? [], status.edges);
  showServices(status);
  showRobots(robots);
}

function size(bytes) {
  const [unit, name] = [[1e9, "GB"], [1e6, "MB"]].find(([least]) => bytes >= least) ?? [1e3, "kB"];
  return `${formatNumber(bytes / unit)} ${name}`;
}

export function showDisk({ steps_on_disk, log_bytes, deleted_steps }) {
  const deleted = deleted_steps ? `, and ${count(deleted_steps)} more have been deleted or damaged` : "";
  byId("disk").textContent = log_bytes === null ? "" : `${count(steps_on_disk)} steps are on disk in ${size(log_bytes)}${deleted}`;
}

// On a learner's machine no server has ever reported.
const isServed = (status) => status.services.serve === "running" || !status.latency_counts;

function showMetrics(status) {
  const figures = {
    "return": orDash(status.mean_return, formatNumber),
    "unassisted": orDash(status.unassisted_success, (share) => `${Math.round(100 * share)}%`),
    "episodes": count(status.episodes),
    "steps": count(status.steps),
    "steps a second": formatNumber(status.steps_per_second),
    "missed deadlines": count(status.missed_deadlines),
    "updates": count(status.updates),
    "updates a second": formatNumber(status.updates_per_second),
    "policy age": orDash(status.policy_age, (age) => `${age.toFixed(1)} s`),
    "latency, median": orDash(status.latency_ms, (latency) => `${formatNumber(latency.median)} ms`),
    "latency, p99": orDash(status.latency_ms, (latency) => `${formatNumber(latency.p99)} ms`),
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
  const severities = { "running": "good", "not responding": "bad", "lost": "bad", "failed": "bad" };
  const placed = status.parts.map(({ name, node, state }) => [`${name}: ${state} on ${node}`, severities[state]]);
  const pills = placed.length ? placed : Object.entries(services).map(([name, role]) => {
    const state = status.services[role];
    return [`${name}: ${state}${state === "not running" ? " here" : ""}`, severities[state]];
  });
  byId("services").replaceChildren(...pills.map(([text, severity = ""]) => make("li", `pill ${severity}`, text)));
}

function showRobots(robots) {
  const row = (robot) => make("tr", isFine(robot) ? "" : "bad", ...[
    robot.name, robot.state, orDash(robot.steps, count), orDash(robot.missed_deadlines, count), orDash(robot.last_return, formatNumber),
  ].map((cell) => make("td", "", cell)));
  byId("fleet").hidden = !robots.length;
  byId("robots").replaceChildren(...robots.map(row));
}
