// The log of the session's JSON-RPC frames.

import { button, fill, follower, h, oncePerPaint, placeholder } from "../dom.js";
import { clock, json, size } from "../format.js";

const MAX_FRAMES = 1000;
const MAX_STRING = 1000;
const ARROWS = { request: "→", event: "⋯", response: "←", error: "←", gap: "" };

export function framesPanel(link) {
  const records = [];
  let paused = false;
  const rows = h("div.frames", { tabIndex: 0 });
  const empty = placeholder(
    "frames",
    "No frames yet",
    "The requests, events and responses of every tool call are logged here.",
  );
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter frames",
  });
  const follow = follower(rows);

  const draw = oncePerPaint(() => {
    if (element.hidden) return;
    const wanted = filter.value.toLowerCase();
    const shown = records
      .filter(({ method, text }) => !wanted || `${method} ${text}`.toLowerCase().includes(wanted))
      .map((record) => (record.row ??= row(record)));
    // Rows that stay are left alone, and so keep their selection and their place.
    const kept = new Set(shown);
    for (const old of [...rows.children]) if (!kept.has(old)) old.remove();
    let next = rows.firstChild;
    for (const each of shown) {
      if (each === next) next = next.nextSibling;
      else rows.insertBefore(each, next);
    }
    empty.hidden = records.length > 0;
    follow();
  });

  function log(record) {
    if (paused) return;
    if (records.push(record) > MAX_FRAMES) records.shift();
    draw();
  }

  link.on("traffic", ({ kind, method, frame, omitted, own, past, started, seconds }) => {
    const text = (omitted ? `Abridged from ${size(omitted)}:\n` : "") + json(frame, MAX_STRING);
    // History keeps no time for an event.
    const time = kind !== "event" ? started + (seconds ?? 0) : !past && link.now();
    log({ kind: frame.error ? "error" : kind, method, text, own, time, gist: gistOf(frame) });
  });
  link.on("gap", (missed) =>
    log({ kind: "gap", method: "", text: `${missed} frames were missed` }),
  );

  const pause = button("Pause", () => {
    paused = !paused;
    fill(pause, paused ? "Resume" : "Pause");
  });
  const clear = button("Clear", () => {
    records.length = 0;
    draw();
  });
  filter.oninput = draw;
  const element = h("section.panel", {}, h("div.toolbar", {}, filter, pause, clear), empty, rows);
  return { element, show: draw };
}

/** A frame on one line, without its envelope. */
function gistOf({ id, method, params, result, error }) {
  const line = (value) => json(value, 200).replace(/\n */g, " ");
  if (method === "stream") return `#${params.id} ${params.type} ${line(params.data)}`;
  return `#${id ?? ""} ${line(method ? params : (error ?? result))}`;
}

function row({ kind, method, text, gist, own, time }) {
  const summary = h(
    "summary",
    {},
    h("time", {}, time && clock(time)),
    h("span.arrow", { title: kind }, ARROWS[kind]),
    h("strong", {}, method, own && h("small", {}, " you")),
    h("span.line", {}, gist ?? text),
  );
  const ontoggle = () => details.childElementCount === 1 && details.append(h("pre", {}, text));
  const details = h("details.frame", { "data-kind": kind, ontoggle }, summary);
  return details;
}
