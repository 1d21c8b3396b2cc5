// Telling the user that something they asked for has failed.

import { Cancelled, ConnectionLost } from "../towline.js";
import { h } from "./dom.js";
import { clip } from "./format.js";

const SHOWN_MS = 8000;

export function report(error) {
  // The first was asked for, and the workspace has a banner for the second.
  if (error instanceof Cancelled || error instanceof ConnectionLost) return;
  const notice = h("div.notice", { onclick: () => notice.remove() }, clip(error.message, 400));
  document.getElementById("notices").replaceChildren(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}
