// The session's exposed ports, each shown in a frame.

import { button, choose, fill, h, iconButton, placeholder } from "../dom.js";

/** A preview has an origin of its own. It can't navigate the console, or open windows over it. */
const SANDBOX = "allow-scripts allow-same-origin allow-forms";

export function previewsPanel(link) {
  let ports = [];
  let current;
  let shown = false;
  let lastFocused;
  const chips = h("div.chips");
  const stage = h("div.stand-in");
  const port = h("input.port", {
    type: "number",
    min: 1,
    max: 65535,
    required: true,
    placeholder: "Port",
    "aria-label": "Port",
  });

  async function list(wanted = current?.port) {
    ({ ports } = await link.call("port:list"));
    if (shown) open(ports.find((each) => each.port === wanted) ?? ports[0]);
  }

  function open(preview) {
    const changed = !preview || preview.url !== current?.url;
    current = preview;
    const buttons = ports.map((each) =>
      link.looking(h("button.chip", { onclick: () => open(each) }, h("code", {}, `:${each.port}`))),
    );
    choose(buttons, buttons[ports.indexOf(preview)]);
    fill(chips, buttons);
    ofCurrent.hidden = !preview;
    if (changed) load();
  }

  function load() {
    if (!current) {
      const text = "A port that the session exposes appears here.";
      return fill(stage, placeholder("eye", "No previews", text));
    }
    const title = `The preview of port ${current.port}`;
    const inert = !link.inControl;
    fill(stage, h("iframe.app", { sandbox: SANDBOX, src: current.url, title, inert }));
  }

  async function onsubmit(event) {
    event.preventDefault();
    await link.call("port:expose", { port: port.valueAsNumber });
    await list(port.valueAsNumber);
  }
  const close = () => link.call("port:close", { port: current.port }).then(() => list());
  const openOutside = () => window.open(current.url, "_blank", "noreferrer");
  const ofCurrent = h(
    "div.actions",
    { hidden: true },
    iconButton("refresh", "Reload the preview", load),
    link.acting(button("Open in a tab", openOutside)),
    link.acting(button("Close port", close)),
  );
  const expose = h("button.button", {}, "Expose");
  const form = h("form.actions", { onsubmit }, link.acting(port), link.acting(expose));

  /** Even in an inert frame, a page can take the focus by script, and would get the user's keys. */
  function takeFocusBack() {
    if (link.inControl || !document.hasFocus()) return; // or another window has it
    window.focus();
    lastFocused?.focus();
  }
  const focusListeners = Object.entries({
    focusout: ({ target }) => (lastFocused = target),
    blur: () => setTimeout(takeFocusBack),
  });

  link.on("summary", () => {
    if (shown && `${link.summary.ports}` !== `${ports.map((each) => each.port)}`) list();
  });
  link.on("control", () =>
    stage.querySelector("iframe")?.toggleAttribute("inert", !link.inControl),
  );
  link.on("state", () => link.state === "closed" && forget());
  function forget() {
    ports = [];
    open(undefined);
  }

  return {
    element: h("section.panel", {}, h("div.toolbar", {}, chips, ofCurrent, form), stage),
    show() {
      shown = true;
      for (const listener of focusListeners) addEventListener(...listener);
      if (link.state !== "closed") list();
    },
    hide() {
      shown = false;
      for (const listener of focusListeners) removeEventListener(...listener);
      forget(); // so that an agent's page doesn't run unseen
    },
  };
}
