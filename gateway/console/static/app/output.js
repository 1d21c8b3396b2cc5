// What a call streams and returns: text as text, and pictures as pictures.

import { h, oncePerPaint } from "./dom.js";
import { json, withoutEscapes } from "./format.js";

const PICTURE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const MAX_PICTURES = 20;

export function isPicture(value) {
  return PICTURE_TYPES.includes(value?.mime) && typeof value.data === "string";
}

export function picture({ mime, data }) {
  return h("img.picture", {
    src: `data:${mime};base64,${data}`,
    alt: "A picture from the session",
  });
}

/** A result is a picture, or holds some in a field or a list. */
export function picturesIn(result) {
  const fields = result && typeof result === "object" ? Object.values(result).flat() : [];
  return [result, ...fields].filter(isPicture);
}

/** A result as JSON, without its pictures' data. */
export function resultText(result, limit) {
  const withoutPixels = (_, value) => (isPicture(value) ? { ...value, data: "…" } : value);
  return json(JSON.parse(JSON.stringify(result, withoutPixels)), limit);
}

/** Shows the end of a call's output, up to `limit` characters, and its latest pictures. */
export class Output {
  streamed = false;
  #text = "";
  /** Those that are still to be drawn. */
  #pictures = [];
  #pre = h("pre.output", { hidden: true });
  #frame = h("div.pictures");
  #limit;
  #redraw;

  constructor(limit, onDrawn) {
    this.#limit = limit;
    this.element = h("div.streamed", {}, this.#pre, this.#frame);
    this.#redraw = oncePerPaint(() => {
      this.#pre.textContent = withoutEscapes(this.#text).trimEnd();
      this.#pre.hidden = !this.#pre.textContent;
      this.#frame.append(...this.#pictures.splice(0).map(picture));
      while (this.#frame.childElementCount > MAX_PICTURES) this.#frame.firstChild.remove();
      onDrawn?.();
    });
  }

  add({ type, data }) {
    if (isPicture(data)) {
      this.#pictures = [...this.#pictures, data].slice(-MAX_PICTURES);
      this.#redraw();
    } else if (type === "stdout" || type === "stderr") {
      this.write(String(data));
    } else if (typeof data?.message === "string") {
      this.write(`${data.message}\n`);
    } else if (type !== "chunk") {
      this.write(`${type}: ${JSON.stringify(data)}\n`);
    }
  }

  /** A result's pictures take the place of those that were streamed, as they are the same. */
  showPictures(pictures) {
    if (!pictures.length) return;
    this.#frame.replaceChildren();
    this.#pictures = pictures.slice(-MAX_PICTURES);
    this.#redraw();
  }

  writeLine(text) {
    this.write(`${/[^\n]$/.test(this.#text) ? "\n" : ""}${text}\n`);
  }

  write(text) {
    this.streamed = true;
    this.#text += text;
    if (this.#text.length > this.#limit) this.#text = `…${this.#text.slice(-this.#limit)}`;
    this.#redraw();
  }
}
