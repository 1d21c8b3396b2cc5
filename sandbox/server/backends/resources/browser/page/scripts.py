"""JavaScript that runs in pages. Callers' text reaches it only as arguments."""

import re
from pathlib import Path


def read_scripts(folder: Path, *names: str) -> str:
    """Join some files, without the comments and indentation that each call would have to carry."""
    source = "".join((folder / f"{name}.js").read_text("utf-8") for name in names)
    return re.sub(r"(?ms)^ *(?:/\*.*?\*/\n|//.*?\n|\n)?", "", source)


_IN_PAGE = Path(__file__).parent / "in_page"
EDITORS = read_scripts(_IN_PAGE, "editors")
NOTE_ACTIVITY = read_scripts(_IN_PAGE, "activity")
AIMING = read_scripts(_IN_PAGE, "aiming")
_READING = read_scripts(_IN_PAGE, "editors", "visible_html")

#: `aim=surface` matches what a person would click to work an element.
_AIM_ENGINE = f"""(() => {{ {AIMING}
  return {{queryAll: element => [surfaceOf(element)]}};
}})()"""

#: `editor=input` matches what takes the keys for an element's code editor, and `editor=focused` the
#: one that has the focus.
_EDITOR_ENGINE = f"""(() => {{ {EDITORS}
  return {{queryAll(element, what) {{
    let focused = document.activeElement;
    while (focused?.shadowRoot?.activeElement) focused = focused.shadowRoot.activeElement;
    if (what === "focused") return focused?.matches(EDITOR_INPUTS) ? [focused] : [];
    return [inputOfEditor(element)].filter(Boolean);
  }}}};
}})()"""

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

SELECTOR_ENGINES = {"aim": _AIM_ENGINE, "editor": _EDITOR_ENGINE, "ref": REF_ENGINE}

FREE_POINT = f"element => {{ {AIMING} return freePoint(element) }}"

#: Gives an element the focus. Returns who has it then: "it", which includes what it holds and what
#: it passed the focus to, or else "nobody" or "another".
FOCUS = """element => {
  const holder = () => element.getRootNode().activeElement ?? document.activeElement;
  const before = holder();
  element.focus();
  if (holder() !== before || element.contains(before) || element.control === before) return "it";
  return before === document.body && document.hasFocus() ? "nobody" : "another";
}"""

#: Gives a field the focus. Returns whether it looks usable and yet lacks it, as behind a modal.
REFUSES_FOCUS = """element => {
  const field = element.closest("input, textarea") ?? element.closest("label")?.control ?? element;
  if (!field.matches(":read-write") || !field.checkVisibility({visibilityProperty: true}))
    return false;
  (field.isContentEditable && field.closest("[contenteditable]") || field).focus();
  const holder = field.getRootNode().activeElement;
  return holder !== field && !(holder?.isContentEditable && holder.contains(field));
}"""

#: Whether the page took the text as a paste. The clipboard keeps what it has.
PASTE = """(element, text) => {
  const clipboardData = new DataTransfer();
  clipboardData.setData("text/plain", text);
  const init = {clipboardData, bubbles: true, cancelable: true, composed: true};
  return !element.dispatchEvent(new ClipboardEvent("paste", init));
}"""

#: Shows a sample for a frame, so that a new renderer has loaded its fonts and its layout code.
SHOW_SAMPLE = """new Promise(done => {
  document.body.innerHTML = "<h1>A</h1><p>b <a href=c>d</a><input><button>e</button>";
  requestAnimationFrame(() => setTimeout(done));
})"""

#: The title, once what an input event queued has run, such as the submission of a form. It waits
#: up to some milliseconds for the timers and transitions that in_page/activity.js has noted.
TITLE_AFTER_TASKS = """scheduler.postTask(async () => {
  await globalThis[Symbol.for("towline:settle")]?.settle(%d);
  return document.title.slice(0, 1000);
})"""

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

#: How far the page is scrolled and can be, as JSON.
SCROLL_POSITION = """(page => JSON.stringify({
  x: Math.round(scrollX), max_x: page.scrollWidth - page.clientWidth,
  y: Math.round(scrollY), max_y: page.scrollHeight - page.clientHeight,
}))(document.scrollingElement ?? document.documentElement)"""

VISIBLE_HTML = f"limit => {{ {_READING} return visibleHtml(limit) }}"
