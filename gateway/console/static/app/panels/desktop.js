// The session's desktop.

import { h } from "../dom.js";
import { screenPanel } from "./screen.js";

/** Long enough to hear of a command that fails at once. Input waits behind it. */
const LAUNCH_SECONDS = 0.5;

export function desktopPanel(link) {
  const hands = {
    scrollStep: 100, // one notch of the wheel, which is the least that the desktop can do
    press(point, { button, modifiers }) {
      if (modifiers.length) link.call("vm:click", { ...point, button, hold: modifiers.join("+") });
      else link.call("vm:mouse_down", { ...point, button });
    },
    release(point, { button, modifiers }) {
      if (!modifiers.length) link.call("vm:mouse_up", { ...point, button });
    },
    move: (point) => link.call("vm:move", point),
    scroll: (point, delta_x, delta_y) => link.call("vm:scroll", { ...point, delta_x, delta_y }),
    key: (key) => link.call("vm:key", { key }),
    type: (text) => link.call("vm:type", { text }),
  };
  const command = h("input.address", {
    placeholder: "Launch a program, such as xterm",
    "aria-label": "Program",
    required: true,
    spellcheck: false,
  });
  const onsubmit = (event) => {
    event.preventDefault();
    link.call("vm:launch", { command: command.value, timeout: LAUNCH_SECONDS });
    command.value = "";
  };
  const controls = link.readOnly ? [] : [h("form.grow", { onsubmit }, link.acting(command))];
  return screenPanel(link, { resource: "vm", symbol: "desktop", noun: "desktop", hands, controls });
}
