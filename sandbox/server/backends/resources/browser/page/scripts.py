"""JavaScript that runs in pages. Callers' text reaches it only as arguments."""

#: A selector engine that matches an element which can be clicked this instant. Playwright would
#: watch it for two frames to see whether it moves; asking about animations takes none.
READY_ENGINE = """({
  queryAll(element) {
    const boxes = element.getClientRects();
    if (window !== top || boxes.length !== 1) return [];
    const {x, y, width, height} = boxes[0];
    const hit = element.getRootNode().elementFromPoint(x + width / 2, y + height / 2);
    const ready = element.contains(hit)
      && x >= 0 && y >= 0 && x + width <= innerWidth && y + height <= innerHeight
      && !element.closest(":disabled, [aria-disabled=true]")
      && !document.getAnimations().some(animation =>
        animation.playState === "running" && animation.effect?.target?.contains(element));
    return ready ? [element] : [];
  },
})"""

#: A selector engine that matches the element with a ref. Only the snapshot's script knows which
#: that is, and events are all that its world shares with Playwright's.
REF_ENGINE = """({
  queryAll(_, ref) {
    const found = [], note = event => found.push(event.composedPath()[0]);
    addEventListener("towline:here", note, true);
    dispatchEvent(new CustomEvent("towline:find", {detail: ref}));
    removeEventListener("towline:here", note, true);
    return found;
  },
})"""

#: Shows a sample for a frame, so that a new renderer has loaded its fonts and its layout code.
SHOW_SAMPLE = """new Promise(done => {
  document.body.innerHTML = "<h1>A</h1><p>b <a href=c>d</a><input><button>e</button>";
  requestAnimationFrame(() => setTimeout(done));
})"""

#: The title, once what an input event queued has run, such as the submission of a form.
TITLE_AFTER_TASKS = "scheduler.postTask(() => document.title.slice(0, 1000))"

#: Runs a caller's code. The value leaves the page as JSON text, and only if it is small enough.
EVALUATE = r"""async (element, [source, limit]) => {
  const AsyncFunction = (async () => {}).constructor;
  const compiles = (Kind, body) => { try { return new Kind(body); } catch { return null; } };
  const needsBody = /\b(await|return)\b/.test(source) && !compiles(Function, `"use strict";
    class Check { static { ${source}\n} }`);
  const run = (needsBody || /^\s*(\{|function\b|async\b)/.test(source))
    && compiles(AsyncFunction, `return (${source.replace(/[\s;]+$/, "")}\n)`)
    || needsBody && compiles(AsyncFunction, source)
    || (() => (0, eval)(source));
  let value = await run();
  if (typeof value === "function") value = await value(element ?? undefined);
  const json = JSON.stringify(value, (_, item) =>
    typeof item === "bigint" || item instanceof Error ? String(item)
    : typeof item === "string" ? item.toWellFormed()
    : item && item.window === item || item === document ? String(item)
    : item instanceof Element ? item.outerHTML
    : item instanceof Map ? Object.fromEntries(item)
    : item instanceof Set || item instanceof NodeList || item instanceof HTMLCollection ? [...item]
    : item) ?? "null";
  return json.length > limit ? json.length : json;
}"""

#: An input's type, if it would drop this value.
REFUSING_TYPE = """({type}, value) =>
  Object.assign(document.createElement("input"), {type, value}).value ? null : type"""

#: The first labels in a drop-down list, given it or its own label.
OPTION_LABELS = """element =>
  [...(element.control ?? element).options ?? []].slice(0, 100).map(option => option.label)"""

#: Adds some base64 to the pieces of an upload.
ADD_PIECE = """(pieces, base64) => {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  pieces.push(bytes);
}"""

#: Cuts the pieces into the listed files, and puts those in a file input.
CHOOSE_FILES = """(input, [pieces, listing]) => {
  if (listing.length > 1 && !input.multiple) throw new Error("This input takes only one file.");
  const all = new Blob(pieces.splice(0)), chosen = new DataTransfer();
  let start = 0;
  for (const [name, type, size] of listing)
    chosen.items.add(new File([all.slice(start, start += size)], name, {type}));
  input.files = chosen.files;
  input.dispatchEvent(new Event("input", {bubbles: true, composed: true}));
  input.dispatchEvent(new Event("change", {bubbles: true}));
}"""

#: A wheel or an answer takes effect by the next frame, and scripts have seen it by the one after.
TWO_FRAMES = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"

#: The page as it is shown: shadow roots and same-origin iframes in place, and nothing undisplayed.
#: The copy is made in an inert document, where no image loads and no custom element runs.
VISIBLE_HTML = """limit => {
  const inert = document.implementation.createHTMLDocument("");
  const pending = [[document.body ?? document.documentElement, inert.body]];
  for (const [source, copy] of pending) {
    const assigned = source.assignedNodes?.() ?? [];
    const inside = source.shadowRoot ?? source.contentDocument?.body ?? source;
    for (const node of assigned.length ? assigned : inside.childNodes) {
      if (node.nodeType === Node.TEXT_NODE) copy.append(node.data);
      if (node.nodeType !== Node.ELEMENT_NODE || node.type === "password") continue;
      if (getComputedStyle(node).display === "none") continue;
      const twin = node.contentDocument ? inert.createElement("div") : inert.importNode(node);
      if (node.localName === "select") twin.multiple = true;  // or each option added resets it
      pending.push([node, copy.appendChild(twin)]);
    }
  }
  const base = document.querySelector("base[href]")?.outerHTML ?? "";
  const html = base + inert.body.outerHTML;
  return html.length > limit ? null : html;
}"""
