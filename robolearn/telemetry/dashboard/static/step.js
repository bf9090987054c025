// Draws one step, live or played back: its cameras, and its action against the limits.

import { formatNumber, make } from "./page.js";

const AT_LIMIT = 0.02;

function rebuild(box, key, build) {
  if (box.dataset.key !== JSON.stringify(key)) box.replaceChildren(...build());
  box.dataset.key = JSON.stringify(key);
}

export function showCameras(box, { cameras = {}, attention = {} }, networkInputs = {}) {
  const views = Object.entries(cameras).flatMap(([name, picture]) => [
    { caption: attention[name] ? `${name}, lit where the policy attends` : name, picture, kind: "", veil: attention[name] },
    ...(networkInputs[name] ? [{ caption: "as the network sees it, with its keypoints", kind: "seen", ...networkInputs[name] }] : []),
  ]);
  rebuild(box, views.map((view) => view.caption), () =>
    views.map(({ caption, kind, veil }) => {
      const images = [{ alt: caption }, ...(veil ? [{ alt: "", className: "attention" }] : [])];
      const frame = make("div", "frame", ...images.map((each) => Object.assign(new Image(), each)));
      return make("figure", kind, frame, make("figcaption", "", caption));
    }));
  views.forEach(({ picture, veil, keypoints = [] }, index) => {
    const frame = box.children[index].firstChild;
    const images = frame.querySelectorAll("img");
    images.forEach((image, layer) => (image.src = [picture, veil][layer]));
    frame.replaceChildren(...images, ...keypoints.map(dot));
  });
}

function dot([y, x, strength], channel) {
  const mark = make("i");
  const place = { left: `${50 + 50 * x}%`, top: `${50 + 50 * y}%` };
  Object.assign(mark.style, place, { opacity: Math.sqrt(strength), background: `hsl(${137 * channel} 90% 50%)` });
  return mark;
}

// `axisButton(index, direction)` may give a button for either end of an action's bar.
export function showActions(box, actions, applied, axisButton = () => "") {
  rebuild(box, actions, () =>
    actions.map(({ name, low, high }, index) =>
      make("div", "action", make("b", "", name), axisButton(index, -1), make("small", "", formatNumber(low)),
        make("span", "track", make("i")), make("small", "", formatNumber(high)), axisButton(index, 1))));
  actions.forEach(({ low, high }, index) => {
    const share = (value) => Math.min(1, Math.max(0, (value - low) / (high - low || 1)));
    const [zero, now] = [share(0), share(applied?.[index] ?? 0)];
    const bar = box.children[index].querySelector("i");
    bar.className = applied && Math.min(now, 1 - now) <= AT_LIMIT ? "limit" : "";
    Object.assign(bar.style, { left: `${100 * Math.min(zero, now)}%`, width: `${100 * Math.abs(now - zero)}%` });
  });
}
