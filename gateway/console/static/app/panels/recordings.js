// Recorded sessions, and the calls of the one that is chosen.

import { Card } from "../card.js";
import { button, fill, h, iconButton, placeholder, prose } from "../dom.js";
import { date, size } from "../format.js";
import { storedList } from "../stored-list.js";

export function recordingsPanel(home) {
  const list = storedList(home, {
    method: "recording:list",
    field: "recordings",
    empty({ recording }) {
      const why = recording
        ? "A session is recorded from its first call."
        : "Set `history.record` to record every session.";
      return placeholder("activity", "No recordings", prose(why));
    },
    describe: ({ session, label, owner, started, ended, calls, missed, size: bytes }) => ({
      title: label ?? session,
      facts: [
        date(started),
        owner,
        ended ? `${calls} calls` : "running, or cut off",
        missed && `${missed} not recorded`,
        size(bytes),
      ],
      actions: [
        button("Open", () => play(session, label ?? session)),
        list.deleteButton(label ?? session, "recording:delete", { session }),
      ],
    }),
  });
  const element = h("section.panel", {}, list.element);

  function showList() {
    fill(element, list.element);
    return list.show();
  }

  async function play(session, title) {
    const cards = h("div.cards", { tabIndex: 0 });
    const back = iconButton("back", "All recordings", showList);
    fill(element, h("div.toolbar", {}, back, h("strong.grow", {}, title)), cards);

    async function read(offset) {
      const { lines, next } = await home.call("recording:read", { session, offset });
      cards.append(...lines.flatMap(draw));
      if (next === null) return;
      const more = button("Show more", () => {
        more.remove();
        return read(next);
      });
      cards.append(more);
    }
    await read(0);
  }

  return { element, show: showList };
}

function draw(line) {
  if (line.type === "gap") {
    return h("p.hint", {}, `${line.missed} calls were not recorded: ${line.reason}`);
  }
  if (line.type === "end") return h("p.hint", {}, `The session ended on ${date(line.ended)}.`);
  if (line.type !== "call") return [];
  const card = new Card(line, { who: line.guest && "guest" });
  for (const event of line.events ?? []) card.add(event);
  if (line.seconds === null) card.conclude("unknown", "cut off");
  else card.finish(line);
  return card.element;
}
