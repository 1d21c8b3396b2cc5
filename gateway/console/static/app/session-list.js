// The list of live sessions.

import { choose, fill, h } from "./dom.js";
import { age, usage } from "./format.js";
import { STORED } from "./stored.js";

const FILTER_FROM = 9;
const STORED_ROW = {
  title: "Stored",
  detail: "Recordings and saved boxes",
  state: "idle",
};

export class SessionList {
  #rows = new Map();
  #own = h("div.session-rows");
  #stored = h("div.session-rows");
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
    const parts = [this.#own, this.#stored, heading, this.#filter, this.#others, this.#note];
    this.element = h("nav.sessions", { "aria-label": "Sessions" }, parts);
    this.#draw(this.#stored, { id: STORED }, STORED_ROW);
  }

  update(sessions, total, ownId) {
    const own = sessions.find(({ id }) => id === ownId) ?? { id: ownId };
    const others = sessions.filter((summary) => summary !== own);
    const live = new Set([STORED, ownId, ...others.map(({ id }) => id)]);
    for (const [id, row] of this.#rows) {
      if (live.has(id)) continue;
      row.element.remove();
      this.#rows.delete(id);
    }
    const ownRow = { title: this.#ownTitle, detail: "Ends with this tab", state: "own" };
    this.#draw(this.#own, own, ownRow);
    const byLabel = Map.groupBy(others, ({ label }) => label);
    for (const summary of others) {
      const isUnique = byLabel.get(summary.label).length === 1;
      this.#draw(this.#others, summary, describe(summary, isUnique));
    }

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

  /** While the gateway doesn't answer, nothing says that these sessions still live. */
  setStale(stale) {
    this.#others.inert = stale;
  }

  mark(id) {
    const elements = [...this.#rows.values()].map((row) => row.element);
    choose(elements, this.#rows.get(id)?.element);
  }

  /** Rows are changed in place, so that a click or the focus survives an update. */
  #draw(parent, summary, { title, time = "", detail, used = "", state }) {
    if (!this.#rows.has(summary.id)) {
      const cells = [h("span.dot"), h("strong"), h("time"), h("span.detail"), h("span.usage")];
      const element = h("button.session", { onclick: () => this.#open(summary) }, cells);
      this.#rows.set(summary.id, { element, cells });
      parent.append(element);
    }
    const row = this.#rows.get(summary.id);
    const { element, cells } = row;
    row.words = `${title} ${detail}`.toLowerCase();
    element.title = summary.token ? `${summary.id}, opened with the token ${summary.token}` : "";
    cells[0].dataset.state = state;
    [title, time, detail, used].forEach((text, index) => {
      if (cells[index + 1].textContent !== text) cells[index + 1].textContent = text;
    });
  }

  /** It matches the words that are shown, or a whole id. Figures change too often to search by. */
  #applyFilter() {
    const wanted = this.#filter.value.trim().toLowerCase();
    for (const [id, { element, words }] of this.#rows) {
      if (element.parentElement !== this.#others) continue;
      element.hidden = !words.includes(wanted) && id !== wanted;
    }
  }
}

function describe(summary, isUnique) {
  const { id, label, running, resources, connected } = summary;
  const work = running.filter((method) => !/:watch|^session:|^bash:attach$/.test(method));
  const title =
    label === null ? id.slice(0, 12) : isUnique ? label : `${label} (${id.slice(0, 6)})`;
  const row = { title, time: age(summary.age), used: usage(summary.usage) };
  if (!connected) return { ...row, detail: "Waiting for its client", state: "away" };
  if (work.length) return { ...row, detail: work.join(", "), state: "busy" };
  return { ...row, detail: resources.join(" · ") || "Nothing open", state: "idle" };
}
