// What all parts of the page share. Text only ever goes in as text.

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

export const brief = (number) => Number(number.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });

async function ask(path, options) {
  const reply = await fetch(`api/${path}`, { headers, ...options });
  const body = await reply.json();
  if (!reply.ok) throw new Error(`${body.cause}. ${body.remedy}.`);
  return body;
}

export const get = (path) => ask(path, { signal: AbortSignal.timeout(20000) });
export const post = (order) => ask("control", { method: "POST", body: JSON.stringify(order) });

let fading;
export function tell(text, isBad = false) {
  Object.assign(byId("news"), { textContent: text, className: isBad ? "bad" : "", hidden: false });
  clearTimeout(fading);
  fading = setTimeout(() => (byId("news").hidden = true), isBad ? 10000 : 3000);
}

export function complain(error) {
  const isLost = error instanceof TypeError;
  tell(isLost ? "The dashboard does not answer. If a robot is moving, use its terminal or its power switch." : error.message, true);
}

// One request at a time, none while the tab is hidden, and fewer when they are slow.
export async function poll(milliseconds, work, onFailure = () => {}) {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await work().catch(onFailure);
    const rest = Math.max(milliseconds, 2 * (performance.now() - began));
    await new Promise((wake) => setTimeout(wake, rest));
  }
}

// Leaves a list alone while it is in use, and keeps what was chosen in it.
export function fill(select, options) {
  const key = JSON.stringify(options);
  if (select.dataset.key === key || (select === document.activeElement && select.length)) return;
  const chosen = select.dataset.chosen;
  select.onchange = () => {
    select.dataset.chosen = select.value;
    select.blur();
  };
  select.replaceChildren(...options.map(([text, value]) => new Option(text, value, false, `${value}` === chosen)));
  select.dataset.key = key;
}
