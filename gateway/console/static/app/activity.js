// The feed of a session's calls, from the start of its history: a card for each.

import { Card } from "./card.js";
import { follower, h, iconButton, placeholder } from "./dom.js";

const MAX_CARDS = 1000;
/** What a console calls to look on, and for each key or movement. */
const ROUTINE = new Set([
  ...["bash:attach", "bash:input", "bash:jobs", "bash:resize", "bash:watch"],
  ...["browser:input", "browser:watch", "browser:watch_window"],
  ...["file:list", "file:read", "file:watch"],
  ...["vm:key", "vm:mouse_down", "vm:mouse_up", "vm:move", "vm:scroll", "vm:type", "vm:watch"],
]);

export function activity(link) {
  const running = new Map();
  const cards = h("div.cards", { tabIndex: 0 });
  const empty = placeholder(
    "activity",
    "No calls yet",
    "Each call that an agent makes in this session appears here.",
  );
  const follow = follower(cards);
  cards.addEventListener("load", follow, true);

  function append(element) {
    empty.remove();
    cards.append(element);
    if (cards.childElementCount > MAX_CARDS) cards.firstChild.remove();
  }

  function begin({ call, method, started, own, guest }, params) {
    const stop = () => link.call("session:cancel", { number: call });
    const cancel = link.readOnly
      ? null
      : link.acting(iconButton("close", "Cancel this call", stop));
    const who = own ? "you" : guest && "guest";
    running.set(call, new Card({ method, params, started }, { who, cancel, onGrowth: follow }));
    append(running.get(call).element);
  }

  /** Looking on and typing would crowd out the agent's work. Frames has them. */
  function isNoise({ method, own, guest }, params) {
    const laterPiece = method === "file:upload" && params?.offset !== 0;
    return (own || guest) && (laterPiece || ROUTINE.has(method));
  }

  function abandonAll(why) {
    for (const card of running.values()) card.conclude("unknown", why);
  }

  link.on("traffic", (traffic) => {
    const { kind, call, frame, seconds } = traffic;
    if (kind === "request") {
      if (!isNoise(traffic, frame.params)) begin(traffic, frame.params);
    } else if (kind === "event") {
      running.get(call)?.add(frame.params);
    } else {
      if (!running.has(call) && !isNoise(traffic)) begin(traffic); // its request was missed
      running.get(call)?.finish({ ...frame, seconds });
      running.delete(call);
    }
    follow();
  });
  link.on("gap", (missed) => {
    abandonAll("may have ended");
    for (const [call, card] of running) if (!card.element.isConnected) running.delete(call);
    if (!cards.lastChild?.matches(".hint")) append(h("p.hint", { "data-missed": 0 }));
    const note = cards.lastChild;
    note.dataset.missed = Number(note.dataset.missed) + missed;
    note.textContent = `${note.dataset.missed} frames are no longer kept, or came too fast to show.`;
    follow();
  });
  const ticking = setInterval(() => running.forEach((card) => card.tick(link.now())), 1000);
  link.session.closed.then(() => {
    clearInterval(ticking);
    abandonAll("cut off");
  });

  const heading = h("h2.caption", {}, "Activity");
  return h("aside.activity", { "aria-label": "Activity" }, heading, empty, cards);
}
