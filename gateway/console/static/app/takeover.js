// Turns the user's mouse and keyboard, over a picture of a screen, into calls on `hands`:
// press, release, move, scroll, key and type.

import { h, newestOnly } from "./dom.js";

const BUTTONS = ["left", "middle", "right"];
/** Keys that do nothing alone, or whose text arrives later as input. */
const SILENT = /^(Shift|Control|Alt|AltGraph|Meta|OS|Fn|\w+Lock|Dead|Process|Unidentified)$/;
const PIXELS_PER_LINE = 33;

export function takeover(canvas, hands) {
  // Text from dead keys, input methods and pasting only ever goes to an editable element.
  const keys = h("textarea.keys", {
    "aria-label": "Keyboard",
    autocapitalize: "off",
    hidden: true,
  });
  let held;
  let point;
  const scrolled = { x: 0, y: 0 };

  function locate({ clientX, clientY }) {
    const box = canvas.getBoundingClientRect();
    const along = (offset, shown, real) =>
      Math.min(Math.max(Math.floor((offset / shown) * real), 0), real - 1);
    point = {
      x: along(clientX - box.left, box.width, canvas.width),
      y: along(clientY - box.top, box.height, canvas.height),
    };
  }

  function release() {
    if (held) hands.release(point, held);
    held = undefined;
  }

  const move = newestOnly(() => keys.hidden || hands.move(point));
  const scroll = newestOnly(() => {
    const step = hands.scrollStep ?? 1;
    const [x, y] = [scrolled.x, scrolled.y].map((pixels) => Math.trunc(pixels / step) * step);
    scrolled.x -= x;
    scrolled.y -= y;
    return (x || y) && hands.scroll(point, x, y);
  });

  const onCanvas = {
    pointerdown: (event) => canvas.setPointerCapture(event.pointerId),
    mousedown(event) {
      event.preventDefault();
      keys.focus();
      if (held || !BUTTONS[event.button]) return;
      locate(event);
      held = {
        button: BUTTONS[event.button],
        count: event.detail,
        modifiers: modifiers(event),
      };
      hands.press(point, held);
    },
    mouseup(event) {
      locate(event);
      release();
    },
    mousemove(event) {
      locate(event);
      move();
    },
    wheel(event) {
      event.preventDefault();
      locate(event);
      const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : PIXELS_PER_LINE;
      scrolled.x += event.deltaX * unit;
      scrolled.y += event.deltaY * unit;
      scroll();
    },
    contextmenu: (event) => event.preventDefault(),
  };
  for (const [type, listener] of Object.entries(onCanvas)) {
    canvas.addEventListener(type, (event) => keys.hidden || listener(event), { passive: false });
  }

  keys.onkeydown = (event) => {
    const { key, ctrlKey, metaKey, shiftKey, altKey } = event;
    if (event.isComposing || SILENT.test(key)) return;
    const character = [...key].length === 1;
    const composed = event.getModifierState("AltGraph") || (altKey && !/^\w$/.test(key));
    const pasting = key.toLowerCase() === "v" && (metaKey || (ctrlKey && shiftKey));
    if (character && (composed || pasting || !(ctrlKey || metaKey || altKey))) return;
    event.preventDefault();
    hands.key([...modifiers(event), key].join("+"));
  };
  const typeWhatCame = (event) => {
    if (event.isComposing || !keys.value) return;
    hands.type(keys.value);
    keys.value = "";
  };
  keys.addEventListener("input", typeWhatCame);
  keys.addEventListener("compositionend", typeWhatCame);
  keys.onblur = release; // or the button would stay down for the agent

  return {
    element: keys,
    setActive(active) {
      release();
      keys.hidden = !active;
      if (active) keys.focus();
    },
  };
}

/** A Mac's Command key stands for Control, since the far side is not a Mac. */
function modifiers({ ctrlKey, metaKey, altKey, shiftKey }) {
  return [(ctrlKey || metaKey) && "Control", altKey && "Alt", shiftKey && "Shift"].filter(Boolean);
}
