// Teleoperation by keys and held buttons. The robot ends the intervention if these messages stop.

import { byId, showError, make, post } from "./page.js";

const KEYS = [
  ["ArrowDown", "ArrowUp"], ["ArrowRight", "ArrowLeft"], ["KeyS", "KeyW"], ["KeyD", "KeyA"],
  ["KeyF", "KeyR"], ["KeyG", "KeyT"], ["KeyH", "KeyY"], ["KeyJ", "KeyU"],
];
const ARROWS = { ArrowDown: "↓", ArrowUp: "↑", ArrowRight: "→", ArrowLeft: "←" };
const REPEAT = 60; // ms
const SLOWLY = 0.3;

export const teleop = { pid: 0, size: 0 };
const held = new Set();
let [isHolding, isSlow, isSending, wasTeleoperating] = [false, false, false, false];

const code = (index, direction) => KEYS[index]?.[(direction + 1) / 2] ?? `${index} ${direction}`;

async function send() {
  const isTeleoperating = teleop.size > 0 && (isHolding || held.size > 0);
  if (isSending || !(isTeleoperating || wasTeleoperating)) return;
  const axis = (_, index) => (held.has(code(index, 1)) - held.has(code(index, -1))) * (isSlow ? SLOWLY : 1);
  [isSending, wasTeleoperating] = [true, isTeleoperating];
  try {
    await post({ verb: "steer", pid: teleop.pid, axes: isTeleoperating ? Array.from({ length: teleop.size }, axis) : null });
  } catch (error) {
    wasTeleoperating = false;
    release();
    showError(error);
  }
  isSending = false;
}

function hold(is) {
  isHolding = is;
  byId("hold").setAttribute("aria-pressed", is);
  send();
}

export function release() {
  held.clear();
  hold(false);
}

function set(key, isDown) {
  held[isDown ? "add" : "delete"](key);
  send();
}

export function axisButton(index, direction) {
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
  const isOurs = KEYS.slice(0, teleop.size).flat().includes(event.code);
  const isForOthers = event.ctrlKey || event.metaKey || event.altKey;
  if (event.type === "keyup") set(event.code, false);
  else if (event.metaKey) release(); // macOS reports no release of other keys meanwhile
  else if (isOurs && !isForOthers) {
    event.preventDefault(); // or a list or the slider would move too
    if (!event.repeat) set(event.code, true);
  }
}

addEventListener("keydown", onKey);
addEventListener("keyup", onKey);
addEventListener("blur", release);
document.addEventListener("visibilitychange", release);
byId("hold").onclick = () => hold(!isHolding);
setInterval(send, REPEAT);
