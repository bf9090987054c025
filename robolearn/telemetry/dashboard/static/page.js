// Helpers for the whole page. Text is never inserted as HTML.

const MAX_POLL_INTERVAL = 3000; // ms

const given = new URLSearchParams(location.hash.slice(1)).get("token");
if (given) {
  sessionStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname);
}
addEventListener("hashchange", () => location.reload());
const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };

export const byId = (id) => document.getElementById(id);

export function make(tag, className = "", ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

export const formatNumber = (number) => Number(number.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });

export const orDash = (value, show) => (value === null || value === undefined ? "–" : show(value));
export const count = (number) => number.toLocaleString("en");

// An error has a `status` if the dashboard answered.
async function ask(path, seconds, options) {
  const reply = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(1000 * seconds), ...options });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(`${body.cause}. ${body.remedy}.`), { status: reply.status });
  return body;
}

// Commands carry the dashboard's time, so that it can refuse one that was delayed.
let clockOffset;
const seconds = () => performance.now() / 1000;
export const setClock = (clock) => (clockOffset = clock - seconds());

export const get = (path, timeout = 60, options = {}) => ask(path, timeout, options);
export const post = (command, timeout = 5) =>
  ask("control", timeout, { method: "POST", body: JSON.stringify({ ...command, clock: clockOffset + seconds() }) });

let fading;
export function notify(text, isBad = false) {
  Object.assign(byId("news"), { textContent: text, className: isBad ? "bad" : "", hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => (byId("news").hidden = true), isBad ? 10000 : 3000);
}

export function showError(error) {
  notify(error.status ? error.message : "The dashboard does not answer. If a robot is moving, use its terminal or its power switch.", true);
}

// One request at a time, none while the tab is hidden, and fewer when they are slow.
export async function poll(milliseconds, work) {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await work().catch(() => {}); // connection.js says why
    const rest = Math.max(milliseconds, Math.min(MAX_POLL_INTERVAL, 2 * (performance.now() - began)));
    await new Promise((wake) => setTimeout(wake, rest));
  }
}

// Sets the options and keeps the user's selection, if it still exists. The default is `first`.
export function fill(select, options, first = options[0]?.[1]) {
  const key = JSON.stringify([options, first]);
  if (select.dataset.key === key) return;
  const { scrollTop } = select;
  select.replaceChildren(...options.map(([text, value]) => Object.assign(new Option(text, value), { title: text })));
  select.value = select.dataset.chosen ?? first;
  select.scrollTop = scrollTop;
  select.dataset.key = key;
}
for (const select of document.querySelectorAll("select")) {
  for (const kind of ["change", "click"]) select.addEventListener(kind, () => (select.dataset.chosen = select.value));
}
