// How elements are displayed: whether at all, with which children, and with what text from CSS.

// Looking a name up on the window is slow.
const {Element, HTMLElement, HTMLFormElement, SVGElement, Text, getComputedStyle} = globalThis;

/** Elements that are nested deeper are left out. The HTML parser stops at the same depth. */
const MAX_DEPTH = 512;
const words = text => new Set(text.split(/\s+/));
/** What is written in these is never shown as such. */
const OPAQUE = words("audio iframe noscript script style textarea video");
const CSS_STRING = /"(?:[^"\\]|\\[^])*"/g;
/** Of other languages than HTML, the tags that mean something here. */
const FOREIGN_TAGS = words("a math script style svg");

// A form's fields hide its properties of the same name, so these don't go by them.

const [firstChild, nextSibling] = ["firstChild", "nextSibling"]
  .map(name => Object.getOwnPropertyDescriptor(Node.prototype, name).get);

function tagOf(element) {
  if (element instanceof HTMLFormElement) return "form";
  const tag = element.localName;
  return element instanceof HTMLElement || FOREIGN_TAGS.has(tag) ? tag : "";
}

function matches(element, selector) {
  return Element.prototype.matches.call(element, selector);
}

/** Styles are the slow part of a snapshot, so each element is asked once. */
const looks = new Map();

function lookOf(element) {
  let look = looks.get(element);
  if (look) return look;
  const style = getComputedStyle(element), {display} = style, tag = tagOf(element);
  // These have no box of their own, yet what is in them shows.
  const boxless = display === "contents"
    || (tag === "option" || tag === "optgroup") && display !== "none" && element.closest("select");
  const rendered = Boolean(boxless) || element.checkVisibility();
  const visible = rendered && style.visibility === "visible";
  const decorated = visible && tag !== "option" && tag !== "optgroup";
  look = {
    style,
    display,
    rendered,
    visible,
    gap: display === "inline" && tag !== "br" ? "" : " ",
    before: decorated ? generatedText(element, "::before") : "",
    after: decorated ? generatedText(element, "::after") : "",
  };
  looks.set(element, look);
  return look;
}

function generatedText(element, pseudo) {
  const style = getComputedStyle(element, pseudo), {content} = style;
  if (content === "none" || style.display === "none" || style.visibility === "hidden") return "";
  if (content.endsWith(")")) return "";  // a counter, or an image whose URL may be huge
  // After a slash comes the text for those who can't see what is before it.
  const spoken = content.match(/^(?:(?:"(?:[^"\\]|\\[^])*"|[^"/])*\/)?([^]*)/)[1];
  if (spoken.replace(CSS_STRING, "").trim()) return "";
  const text = (spoken.match(CSS_STRING) ?? []).map(string => string.slice(1, -1)).join("")
    .replace(/\\([0-9a-f]{1,2} |[^])/g, (_, escaped) => escaped.length > 1 ? " " : escaped);
  return style.display === "inline" ? text : ` ${text} `;
}

/** Its own box, or that of its content if it has none, as a link around a floating image hasn't. */
function boxOf(element) {
  const box = element.getBoundingClientRect();
  if (!isEmpty(box) || lookOf(element).display !== "contents" && tagOf(element) !== "a") return box;
  const content = new Range();
  content.selectNodeContents(element);
  return content.getBoundingClientRect();
}

/** Whether it takes up room, so that a pointer could be put on it. */
function hasArea(element) {
  return lookOf(element).visible && !isEmpty(boxOf(element));
}

/** Its children as they are shown: through shadow roots and slots, and with those that it owns. */
function childrenOf(element) {
  const tag = tagOf(element);
  if (OPAQUE.has(tag) || tag === "option" && element.getAttribute("label")) return [];
  const children = tag === "slot" ? element.assignedNodes() : [];
  if (!children.length) {
    const folded = tag === "details" && !element.open;
    const root = tag !== "form" && element.shadowRoot || element;
    for (let child = firstChild.call(root); child; child = nextSibling.call(child))
      if (child instanceof Element || child instanceof Text && !folded) children.push(child);
  }
  for (const id of element.getAttribute("aria-owns")?.split(/\s+/) ?? []) {
    const owned = element.getRootNode().getElementById(id);
    if (owned) children.push(owned);
  }
  return children;
}

/** Hints of where a line may break, and the glyphs of icon fonts. */
const UNREADABLE = /[\xad\u200b\ue000-\uf8ff]/g;
const WORD = /[^\s\x85]+/g;

/** The words of a text, on one line. */
function tidy(text) {
  return text.replace(UNREADABLE, "").match(WORD)?.join(" ") ?? "";
}
