// The session's browser: its active tab, with its other tabs and an address bar.

import { fill, h, iconButton } from "../dom.js";
import { report } from "../notices.js";
import { browserPrompts } from "./browser-prompts.js";
import { screenPanel } from "./screen.js";

const MAX_BATCH = 1000;

export function browserPanel(link) {
  const waiting = [];
  let sending = false;

  /** One call is under way at a time. What comes meanwhile goes together in the next. */
  async function send(...inputs) {
    if (inputs[0]?.type === "move" && waiting.at(-1)?.type === "move") waiting.pop();
    waiting.push(...inputs);
    if (sending || !waiting.length) return;
    sending = true;
    try {
      const call = link.call("browser:input", { inputs: waiting.splice(0, MAX_BATCH) });
      const { picker } = await link.keepOpenFor(call);
      if (picker !== undefined) prompts.showPicker(picker);
    } finally {
      sending = false;
      send();
    }
  }

  const mouseButton = (down, point, { button, count, modifiers }) =>
    send(
      { type: "move", ...point },
      { type: "button", down, button, count: Math.min(count || 1, 3), hold: modifiers.join("+") },
    );
  const hands = {
    press: (point, held) => mouseButton(true, point, held),
    release: (point, held) => mouseButton(false, point, held),
    move: (point) => void send({ type: "move", ...point }),
    scroll: (point, delta_x, delta_y) =>
      send({ type: "move", ...point }, { type: "wheel", delta_x, delta_y }),
    key: (key) => send({ type: "key", key }),
    type: (text) => send({ type: "type", text }),
  };

  const address = h("input.address", {
    placeholder: "Enter an address, such as localhost:3000",
    "aria-label": "Address",
    required: true,
    spellcheck: false,
  });
  address.onfocus = () => address.select();
  const onsubmit = (event) => {
    event.preventDefault();
    address.blur();
    send({ type: "navigate", url: address.value });
  };
  const act = (symbol, title, input) =>
    !link.readOnly && link.acting(iconButton(symbol, title, () => send(input)));

  const strip = h("div.chips");
  const tabBar = h("div.toolbar", { hidden: true }, strip);
  function showTabs(tabs) {
    const { url } = tabs.find(({ active }) => active) ?? { url: "" };
    if (document.activeElement !== address) address.value = url === "about:blank" ? "" : url;
    tabBar.hidden = tabs.length < 2;
    fill(strip, tabs.flatMap(tabButtons));
  }
  function tabButtons({ id, title, url, active }) {
    const onclick = () => send({ type: "switch", tab: id });
    const name = h("span", {}, title || url);
    return [
      link.acting(h("button.chip", { onclick, title: url, "aria-current": active }, name)),
      act("close", `Close ${title || url}`, { type: "close", tab: id }),
    ];
  }

  const prompts = browserPrompts(link, send);
  function onEvent({ type, data }) {
    if (type === "alert") return prompts.showAlert(data.message);
    showTabs(data.tabs);
    prompts.showWindow(data);
  }

  return screenPanel(link, {
    resource: "browser",
    symbol: "browser",
    noun: "browser",
    params: { fps: 30, quality: 80 },
    hands,
    controls: [
      act("back", "Back", { type: "go", where: "back" }),
      act("forward", "Forward", { type: "go", where: "forward" }),
      act("refresh", "Reload", { type: "go", where: "reload" }),
      h("form.grow", { onsubmit }, link.acting(address)),
      act("plus", "New tab", { type: "switch" }),
    ],
    bars: [tabBar],
    overlay: prompts.element,
    watchAlso: (signal) =>
      link.tools.has("browser:watch_window") &&
      link.call("browser:watch_window", {}, { signal, onEvent }).catch(report),
  });
}
