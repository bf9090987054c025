// Steering by keys and held buttons. The robot lets go by itself if these messages stop.

import { byId, complain, make, post } from "./page.js";

const KEYS = [
  ["ArrowDown", "ArrowUp"], ["ArrowRight", "ArrowLeft"], ["KeyS", "KeyW"], ["KeyD", "KeyA"],
  ["KeyF", "KeyR"], ["KeyG", "KeyT"], ["KeyH", "KeyY"], ["KeyJ", "KeyU"],
];
const ARROWS = { ArrowDown: "↓", ArrowUp: "↑", ArrowRight: "→", ArrowLeft: "←" };
const REPEAT = 60; // ms
const SLOWLY = 0.3;

export const steering = { pid: 0, size: 0 };
const held = new Set();
let [isHolding, isSlow, isSending, wasSteering] = [false, false, false, false];

const code = (index, direction) => KEYS[index]?.[(direction + 1) / 2] ?? `${index} ${direction}`;

async function send() {
  const isSteering = steering.size > 0 && (isHolding || held.size > 0);
  if (isSending || !(isSteering || wasSteering)) return;
  const lean = (_, index) => (held.has(code(index, 1)) - held.has(code(index, -1))) * (isSlow ? SLOWLY : 1);
  [isSending, wasSteering] = [true, isSteering];
  try {
    await post({ verb: "steer", pid: steering.pid, axes: isSteering ? Array.from({ length: steering.size }, lean) : null });
  } catch (error) {
    wasSteering = false;
    letGo();
    complain(error);
  }
  isSending = false;
}

function hold(is) {
  isHolding = is;
  byId("hold").setAttribute("aria-pressed", is);
  send();
}

export function letGo() {
  held.clear();
  hold(false);
}

function set(key, isDown) {
  held[isDown ? "add" : "delete"](key);
  send();
}

export function handle(index, direction) {
  const key = code(index, direction);
  const label = KEYS[index] ? ARROWS[key] ?? key.slice(3) : direction > 0 ? "+" : "−";
  const button = make("button", "", label);
  button.onpointerdown = (event) => event.button === 0 && set(key, true);
  button.onpointerup = button.onpointerleave = button.onpointercancel = () => set(key, false);
  button.oncontextmenu = (event) => event.preventDefault();
  return button;
}

function onKey(event) {
  isSlow = event.shiftKey;
  const isOurs = KEYS.slice(0, steering.size).flat().includes(event.code);
  const isForOthers = event.ctrlKey || event.metaKey || event.altKey;
  if (event.type === "keyup") set(event.code, false);
  else if (event.metaKey) letGo(); // macOS reports no release of other keys meanwhile
  else if (isOurs && !isForOthers) {
    event.preventDefault(); // or a list or the slider would move too
    if (!event.repeat) set(event.code, true);
  }
}

addEventListener("keydown", onKey);
addEventListener("keyup", onKey);
addEventListener("blur", letGo);
document.addEventListener("visibilitychange", letGo);
byId("hold").onclick = () => hold(!isHolding);
setInterval(send, REPEAT);
