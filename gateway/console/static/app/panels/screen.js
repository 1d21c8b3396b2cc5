// A live screen that can be taken over. The browser and the desktop are each one of these.

import { Cancelled, fromBase64 } from "../../towline.js";
import { button, fill, h, placeholder } from "../dom.js";
import { icon } from "../icons.js";
import { takeover } from "../takeover.js";

/** `params` are for the watch tool. `hands` turns the user's input into calls. `controls` go in the toolbar. */
export function screenPanel(link, { resource, symbol, noun, params, hands, controls, onPicture }) {
  const canvas = h("canvas", { role: "img", "aria-label": `The session's ${noun}` });
  const input = takeover(canvas, hands, () => control(false));
  const display = h("div.display", {}, canvas, input.element);
  const standIn = h("div.stand-in");
  const hint = h("p.screen-hint");
  const toggle = button("", () => control(!input.active));
  const toolbar = h("div.toolbar", {}, controls, !link.readOnly && toggle);
  const viewport = h("div.viewport", {}, display, hint);
  const element = h("section.panel", {}, toolbar, standIn, viewport);
  let watching;
  let shown = false;

  function control(active) {
    input.setActive(active);
    display.classList.toggle("controlled", active);
    toggle.classList.toggle("primary", active);
    fill(toggle, icon("pointer"), active ? "Hand back" : "Take over");
    fill(hint, active && `Your mouse and keys go to the ${noun}. Shift+Esc hands back.`);
  }

  function showInstead(...content) {
    fill(standIn, content);
    standIn.hidden = !content.length;
    viewport.hidden = !standIn.hidden;
    toolbar.hidden = viewport.hidden || !toolbar.childElementCount;
  }

  /** Watching would open the resource, so that is left to the agent or to a click. */
  function sync() {
    if (!shown || watching || link.state === "closed") return;
    if (link.isOpen(resource)) return void watch();
    const { available, reason } = link.tools.get(`${resource}:watch`);
    const text = available ? "It appears here when the session first uses it." : reason;
    const start =
      available && !link.readOnly && button(`Start the ${noun}`, watch, { primary: true });
    showInstead(placeholder(symbol, `No ${noun} is open`, text, start));
  }

  async function watch() {
    const stream = (watching = link.session.stream(`${resource}:watch`, params));
    showInstead(placeholder(symbol, "Connecting", `Waiting for the ${noun}'s first picture.`));
    let failure;
    try {
      for await (const { type, data } of stream) if (type === "image") await paint(data);
    } catch (error) {
      failure = error;
    }
    if (watching !== stream) return;
    watching = undefined;
    control(false);
    if (link.state === "closed") return; // the last picture stays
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
    onPicture?.(image);
  }

  control(false);
  link.on("resources", sync);
  return {
    element,
    show() {
      shown = true;
      sync();
    },
    hide() {
      shown = false;
      control(false);
      watching?.cancel();
      watching = undefined;
    },
  };
}
