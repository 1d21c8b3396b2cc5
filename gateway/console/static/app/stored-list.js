// A list of stored things, read a page at a time.

import { button, fill, h, iconButton } from "./dom.js";

/**
 * `method` returns `{[field]: items, total}`. `describe(item)` gives a row's `title`, `facts` and
 * `actions`, and `empty(result)` what to show for none.
 */
export function storedList(link, { method, field, describe, empty, controls }) {
  let items = [];
  const rows = h("div.stored.scrolls");

  async function load(offset = 0) {
    const result = await link.call(method, { offset });
    items = [...items.slice(0, offset), ...result[field]];
    const more = result[field].length && items.length < result.total;
    fill(
      rows,
      items.length ? items.map((item) => row(describe(item))) : empty(result),
      more && button("Show more", () => load(items.length)),
    );
  }

  const refresh = link.looking(iconButton("refresh", "Refresh", () => load()));
  const toolbar = h("div.toolbar", {}, controls ?? h("span.grow"), refresh);
  return {
    element: h("section.panel", {}, toolbar, rows),
    show: () => link.state !== "closed" && load(),
    /** A button that asks, calls a method that deletes, and lists again. */
    deleteButton(what, method, params) {
      const remove = () =>
        confirm(`Delete ${what} for good?`) && link.call(method, params).then(() => load());
      return link.acting(button("Delete", remove));
    },
  };
}

function row({ title, facts, actions }) {
  const detail = h("span.hint", {}, facts.filter(Boolean).join(" · "));
  const text = h("div.grow", {}, h("strong", {}, title), detail);
  return h("div.stored-row", {}, text, h("div.actions", {}, actions));
}
