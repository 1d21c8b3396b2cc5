// Building elements. A string child always becomes a text node, never markup.

import { icon } from "./icons.js";

/** `h("p.hint", {title}, "text", child)`. A key with a dash, or `role`, is an attribute. */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key.includes("-") || key === "role") element.setAttribute(key, value);
    else element[key] = value;
  }
  return fill(element, ...children);
}

/** Replace an element's children. Lists are flattened, and what is falsy is left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

/** Text, with what is in backticks set as code. */
export function prose(text = "") {
  return text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export function button(label, onclick, { symbol, primary } = {}) {
  const selector = primary ? "button.button.primary" : "button.button";
  return h(selector, { type: "button", onclick }, symbol && icon(symbol), label);
}

export function iconButton(symbol, title, onclick) {
  const properties = { type: "button", title, "aria-label": title, onclick };
  return h("button.icon-button", properties, icon(symbol));
}

/** What a panel shows while it has nothing to show. */
export function placeholder(symbol, title, text, action) {
  return h("div.placeholder", {}, icon(symbol), h("h3", {}, title), h("p", {}, text), action);
}

/** Mark one of a row of buttons as the chosen one. */
export function choose(buttons, chosen) {
  for (const each of buttons) each.setAttribute("aria-current", each === chosen);
}

/** However often the result is called, `draw` runs at most once for each painted frame. */
export function oncePerPaint(draw) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      draw();
    });
  };
}

/** Returns a function that scrolls to the end, unless the reader has scrolled away from it. */
export function follower(scroller) {
  let following = true;
  let last = 0;
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 24) following = true;
    else if (scrollTop < last && scroller.matches(":hover, :focus-within")) following = false;
    last = scrollTop;
  });
  return oncePerPaint(() => following && (scroller.scrollTop = scroller.scrollHeight));
}

/** While one `send` is under way, further requests become a single later one. */
export function newestOnly(send) {
  let busy = false;
  let again = false;
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await send();
      }
    } finally {
      busy = false;
    }
  };
}
