// A form for calling any tool.

import { button, choose, fill, h, placeholder, prose } from "../dom.js";
import { duration } from "../format.js";
import { icon } from "../icons.js";
import { Output, picturesIn, resultText } from "../output.js";
import { schemaForm } from "../schema-form.js";

const MAX_OUTPUT = 100_000;

export function toolsPanel(link) {
  const pages = new Map(); // kept, so that a form holds its values and its running call
  const page = h(
    "div.tool-page.scrolls",
    {},
    placeholder("tools", "Call any tool", "Choose one, and its form is made from its schema."),
  );
  const rows = [...link.tools.values()].map((tool) => {
    const onclick = () => {
      if (!pages.has(tool)) pages.set(tool, toolPage(link, tool));
      choose(rows, row);
      for (const each of pages.values()) each.hidden = each !== pages.get(tool);
      fill(page, [...pages.values()]); // all, so that taking over reaches their buttons
    };
    const row = h(
      "button.entry",
      { onclick, "data-available": tool.available },
      h("code.name", {}, tool.name),
    );
    return row;
  });
  const filter = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter tools",
  });
  filter.oninput = () => {
    for (const row of rows) row.hidden = !row.textContent.includes(filter.value.toLowerCase());
  };
  const list = h(
    "div.tool-list",
    {},
    h("div.toolbar", {}, filter),
    h("div.entries.scrolls", {}, rows),
  );
  return { element: h("section.panel", {}, h("div.two-columns", {}, list, page)) };
}

function toolPage(link, tool) {
  const fields = schemaForm(tool.input_schema);
  const outcome = h("div.outcome");
  const submit = link.acting(h("button.button.primary", {}, icon("play"), "Run"));
  const cancel = button("Cancel", null, { symbol: "stop" });
  const verdict = h("span.hint", { role: "status" });
  cancel.hidden = true;

  async function run(event) {
    event.preventDefault();
    if (submit.disabled || submit.hidden) return;
    const stop = new AbortController();
    const output = new Output(MAX_OUTPUT);
    const began = performance.now();
    cancel.onclick = () => stop.abort();
    [submit.hidden, cancel.hidden] = [true, false];
    fill(verdict, "Running");
    fill(outcome, output.element);
    outcome.classList.add("begun");
    outcome.scrollIntoView({ block: "nearest" });
    try {
      const options = { signal: stop.signal, onEvent: (event) => output.add(event) };
      const result = await link.keepOpenFor(link.call(tool.name, fields.read(), options));
      output.showPictures(picturesIn(result));
      const text = resultText(result, MAX_OUTPUT);
      outcome.append(h("h2.caption", {}, "Result"), h("pre.result", {}, text));
    } catch (error) {
      outcome.append(h("p.problem", {}, `${error.name}: ${error.message}`));
    }
    fill(verdict, duration((performance.now() - began) / 1000));
    [submit.hidden, cancel.hidden] = [false, true];
  }

  const onkeydown = ({ key, ctrlKey, metaKey, currentTarget }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) currentTarget.requestSubmit();
  };
  return h(
    "form.tool",
    { onsubmit: run, onkeydown },
    h("h3", {}, tool.name),
    tool.description.split("\n\n").map((paragraph) => h("p", {}, prose(paragraph))),
    !tool.available && h("p.problem", {}, tool.reason),
    fields.element,
    h("div.actions", {}, submit, cancel, verdict),
    outcome,
  );
}
