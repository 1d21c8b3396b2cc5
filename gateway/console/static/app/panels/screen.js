// A live screen that can be taken over. The browser and the desktop are each one of these.

import { Cancelled, ConnectionLost, fromBase64 } from "../../towline.js";
import { button, fill, h, placeholder } from "../dom.js";
import { takeover } from "../takeover.js";

/**
 * `params` are for the watch tool, and `watchAlso(signal)` runs beside it. `hands` turns the user's
 * input into calls. `controls` go in the toolbar, `bars` under it, and `overlay` over the picture.
 */
export function screenPanel(link, options) {
  const { resource, symbol, noun, params, hands, controls, bars, overlay, watchAlso } = options;
  const canvas = h("canvas", { role: "img", "aria-label": `The session's ${noun}` });
  const input = takeover(canvas, hands);
  const display = h("div.display", {}, canvas, input.element, overlay);
  const standIn = h("div.stand-in");
  const hint = h("p.screen-hint");
  const toolbar = h("div.toolbar", {}, controls);
  const viewport = h("div.viewport", {}, display, hint);
  const live = h("div.panel", {}, controls.length && toolbar, bars, viewport);
  const element = h("section.panel", {}, standIn, live);
  let watching;
  let shown = false;

  function applyControl() {
    const active = link.inControl && shown && !live.hidden;
    input.setActive(active);
    display.classList.toggle("controlled", active);
    const leaving = link.own ? "leaves it" : "hands back";
    fill(hint, active && `Your mouse and keys go to the ${noun}. Shift+Esc ${leaving}.`);
  }

  function showInstead(...content) {
    fill(standIn, content);
    standIn.hidden = !content.length;
    live.hidden = !standIn.hidden;
    applyControl();
  }

  /** Watching would open the resource, so that is left to the agent or to a click. */
  function sync() {
    if (!shown || watching) return;
    if (link.state === "closed") {
      if (live.hidden)
        showInstead(placeholder(symbol, `No ${noun} is open`, "The session is over."));
      return; // or the last picture stays
    }
    if (link.isOpen(resource)) return void watch();
    const { available, reason } = link.tools.get(`${resource}:watch`);
    const text = available ? "It appears here when the session first uses it." : reason;
    const start =
      available &&
      !link.readOnly &&
      link.acting(button(`Start the ${noun}`, watch, { primary: true }));
    showInstead(placeholder(symbol, `No ${noun} is open`, text, start));
  }

  async function watch() {
    const stream = (watching = link.session.stream(`${resource}:watch`, params));
    showInstead(placeholder(symbol, "Connecting", `Waiting for the ${noun}'s first picture.`));
    const ended = new AbortController();
    stream.result.catch(() => {}).then(() => ended.abort());
    watchAlso?.(ended.signal);
    let failure;
    try {
      for await (const { type, data } of stream) if (type === "image") await paint(data);
    } catch (error) {
      failure = error;
    }
    if (watching !== stream) return;
    watching = undefined;
    if (failure instanceof ConnectionLost) return void link.session.closed.then(sync);
    if (!failure || failure instanceof Cancelled) return link.noteClosed(resource);
    const retry = button("Try again", () => link.refresh());
    showInstead(placeholder(symbol, "The picture has stopped", failure.message, retry));
  }

  async function paint(image) {
    const bitmap = await createImageBitmap(
      new Blob([fromBase64(image.data)], { type: image.mime }),
    );
    // The canvas has the screen's own size, so that its coordinates are the tools' coordinates.
    const [width, height] = [bitmap.width, bitmap.height].map((n) =>
      Math.round(n / (image.scale ?? 1)),
    );
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    canvas.getContext("2d").drawImage(bitmap, 0, 0, width, height);
    bitmap.close();
    if (watching && !standIn.hidden) showInstead();
  }

  live.hidden = true;
  link.on("control", applyControl);
  for (const type of ["resources", "state"]) link.on(type, sync);
  return {
    element,
    show() {
      shown = true;
      sync();
    },
    hide() {
      shown = false;
      applyControl();
      watching?.cancel();
      watching = undefined;
    },
  };
}
