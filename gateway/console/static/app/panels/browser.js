// The session's browser: its active tab, with an address bar.

import { h, iconButton } from "../dom.js";
import { screenPanel } from "./screen.js";

/** The browser takes whole clicks, so one is held back this long in case it becomes a double. */
const DOUBLE_CLICK_MS = 200;
const DRAG_PIXELS = 5;

export function browserPanel(link) {
  let heldBack;
  let timer;

  async function act(action, params = {}) {
    sendHeldBack();
    const { url, dialog } = await link.call(`browser:${action}`, { ...params, snapshot: false });
    showAddress({ url });
    if (dialog) await act("dialog", answerTo(dialog));
  }

  function sendHeldBack() {
    const click = heldBack;
    heldBack = undefined;
    clearTimeout(timer);
    if (click) act("click", click);
  }

  let pressed = false;
  const hands = {
    press(_, { count }) {
      pressed = true;
      if (count > 1) clearTimeout(timer);
      else sendHeldBack();
    },
    release({ x, y }, { button, from, modifiers }) {
      pressed = false;
      if (Math.hypot(x - from.x, y - from.y) > DRAG_PIXELS) {
        return act("drag", { ...from, to_x: x, to_y: y });
      }
      const count = Math.min((heldBack?.count ?? 0) + 1, 3);
      heldBack = { x, y, button, count, hold: modifiers.join("+") };
      timer = setTimeout(sendHeldBack, DOUBLE_CLICK_MS);
    },
    move: (point) => pressed || heldBack || act("hover", point),
    scroll: (point, delta_x, delta_y) => act("scroll", { ...point, delta_x, delta_y }),
    key: (key) => act("press", { key }),
    type: (text) => act("type", { text }),
  };

  const address = h("input.address", {
    placeholder: "Enter an address, such as localhost:3000",
    "aria-label": "Address",
    readOnly: link.readOnly,
    required: true,
    spellcheck: false,
  });
  address.onfocus = () => address.select();
  function showAddress({ url }) {
    if (document.activeElement !== address) address.value = url === "about:blank" ? "" : url;
  }
  const onsubmit = (event) => {
    event.preventDefault();
    address.blur();
    if (!link.readOnly) act("navigate", { url: address.value });
  };
  const history = [
    iconButton("back", "Back", () => act("back")),
    iconButton("forward", "Forward", () => act("forward")),
    iconButton("refresh", "Reload", () => act("reload")),
  ];
  return screenPanel(link, {
    resource: "browser",
    symbol: "browser",
    noun: "browser",
    params: { fps: 30, quality: 80 },
    hands,
    controls: [...(link.readOnly ? [] : history), h("form.grow", { onsubmit }, address)],
    onPicture: showAddress,
  });
}

function answerTo({ kind, message, default_text }) {
  const question = `The page in the session's browser asks:\n\n${message}`;
  if (kind !== "prompt") return { accept: confirm(question) };
  const text = prompt(question, default_text);
  return { accept: text !== null, text };
}
