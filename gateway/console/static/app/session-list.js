// The list of live sessions.

import { choose, fill, h } from "./dom.js";
import { age } from "./format.js";

const FILTER_FROM = 9;

export class SessionList {
  #rows = new Map();
  #own = h("div.session-rows");
  #others = h("div.session-rows.scrolls");
  #count = h("span.count");
  #note = h("p.hint");
  #filter = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter sessions" });
  #ownTitle;
  #open;

  constructor(ownTitle, open) {
    this.#ownTitle = ownTitle;
    this.#open = open;
    this.#filter.hidden = true;
    this.#filter.oninput = () => this.#applyFilter();
    const heading = h("h2.caption", {}, "Live sessions", this.#count);
    const parts = [this.#own, heading, this.#filter, this.#others, this.#note];
    this.element = h("nav.sessions", { "aria-label": "Sessions" }, parts);
  }

  update(sessions, total, ownId) {
    const own = sessions.find(({ id }) => id === ownId) ?? { id: ownId };
    const others = sessions.filter((summary) => summary !== own);
    const live = new Set([own, ...others].map(({ id }) => id));
    for (const [id, row] of this.#rows) {
      if (live.has(id)) continue;
      row.element.remove();
      this.#rows.delete(id);
    }
    this.#draw(this.#own, own, [this.#ownTitle, "", "Ends with this tab", "own"]);
    for (const summary of others) this.#draw(this.#others, summary, describe(summary));

    const unlisted = total - sessions.length;
    this.#count.textContent = total - 1;
    this.#filter.hidden = others.length < FILTER_FROM && !this.#filter.value;
    fill(
      this.#note,
      unlisted > 0 && `The oldest ${others.length} are shown.`,
      !others.length && "None yet. An agent appears here as soon as it connects.",
    );
    this.#applyFilter();
  }

  mark(id) {
    const elements = [...this.#rows.values()].map((row) => row.element);
    choose(elements, this.#rows.get(id)?.element);
  }

  /** Rows are changed in place, so that a click or the focus survives an update. */
  #draw(parent, summary, [title, time, detail, state]) {
    if (!this.#rows.has(summary.id)) {
      const cells = [h("span.dot"), h("strong"), h("time"), h("span.detail")];
      const element = h("button.session", { onclick: () => this.#open(summary) }, cells);
      this.#rows.set(summary.id, { element, cells });
      parent.append(element);
    }
    const { element, cells } = this.#rows.get(summary.id);
    element.title = summary.token ? `${summary.id}, opened with the token ${summary.token}` : "";
    cells[0].dataset.state = state;
    [title, time, detail].forEach((text, index) => {
      if (cells[index + 1].textContent !== text) cells[index + 1].textContent = text;
    });
  }

  #applyFilter() {
    const wanted = this.#filter.value.toLowerCase();
    for (const row of this.#others.children) {
      row.hidden = !`${row.textContent} ${row.title}`.toLowerCase().includes(wanted);
    }
  }
}

function describe({ id, label, age: seconds, running, resources, connected }) {
  const work = running.filter((method) => !/:watch$|^session:|^bash:attach$/.test(method));
  const heading = [label ?? id.slice(0, 12), age(seconds)];
  if (!connected) return [...heading, "Waiting for its client", "away"];
  if (work.length) return [...heading, work.join(", "), "busy"];
  return [...heading, resources.join(" · ") || "Nothing open", "idle"];
}
