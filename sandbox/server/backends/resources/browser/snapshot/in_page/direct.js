// Readies an element for the mouse or for keys, if that takes no waiting: see page/direct.py.
/* global EDITOR_ROOTS, actsFor, clearCaches, elements, hasArea, hasChanged, reaches, surfaceOf */
/* exported DIRECT */

/** The one element that a ref or a CSS selector means, if Playwright would be sure to agree. */
function elementFor({ref, selector, mayHaveChanged}) {
  if (ref) {
    const element = elements.get(ref)?.deref();
    return element?.isConnected && (mayHaveChanged || !hasChanged(element)) ? element : null;
  }
  // Playwright has pseudo-classes of its own, and looks into shadow roots.
  if (selector.includes(":")) return null;
  for (const each of document.querySelectorAll("*")) if (each.shadowRoot) return null;
  try {
    const found = document.querySelectorAll(selector);
    return found.length === 1 ? found[0] : null;
  } catch {
    return null;  // it is no CSS
  }
}

/**
 * Whether its middle can be clicked this instant. Playwright would watch it for two frames to see
 * whether it moves; asking about animations takes none.
 */
function isReady(element) {
  const boxes = element.getClientRects();
  if (boxes.length !== 1) return false;
  const {x, y, width, height} = boxes[0];
  return width > 0 && height > 0 && x >= 0 && y >= 0
    && x + width <= innerWidth && y + height <= innerHeight
    && reaches(element, x + width / 2, y + height / 2)
    && !element.closest(":disabled, [aria-disabled=true]")
    && !document.getAnimations().some(animation =>
      animation.playState === "running" && animation.effect?.target?.contains(element));
}

const CLICK_EVENTS = ["pointerdown", "mousedown", "pointerup", "mouseup", "click", "auxclick",
  "dblclick", "contextmenu"];
/** A guard ends by itself, as the call that set it may be cancelled. */
const GUARD_MS = 5000;
let guard = null;

/**
 * Keeps the next click at a point from the page, unless it is on the element. That may have moved
 * by then, or the pointer's own arrival may have closed a menu above it or opened one over it.
 */
function guardClick(element, x, y) {
  endGuard();
  const mine = guard = {ended: new AbortController(), hasMissed: null};
  const signal = AbortSignal.any([mine.ended.signal, AbortSignal.timeout(GUARD_MS)]);
  const check = event => {
    if (!event.isTrusted || Math.hypot(event.x - x, event.y - y) > 2) return;
    const hit = event.composedPath().find(node => node.getRootNode?.() === element.getRootNode());
    mine.hasMissed ??= !actsFor(element, hit ?? null);
    if (!mine.hasMissed) return mine.ended.abort();
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  for (const type of CLICK_EVENTS) addEventListener(type, check, {capture: true, signal});
}

/** Returns whether it kept a click from the page. */
function endGuard() {
  const hasMissed = guard?.hasMissed ?? false;
  guard?.ended.abort();
  guard = null;
  return hasMissed;
}

/** Its middle and whether it is in a link that downloads, or "scrolled" if it had to be. */
function spot(element, {guarded}) {
  const surface = isReady(element) ? element : surfaceOf(element);
  const {x, y, width, height} = surface.getBoundingClientRect();
  if (!isReady(surface)) {
    surface.scrollIntoViewIfNeeded();
    const moved = surface.getBoundingClientRect();
    return moved.x === x && moved.y === y ? null : "scrolled";
  }
  const middle = [x + width / 2, y + height / 2];
  if (guarded) guardClick(surface, ...middle);
  return JSON.stringify([...middle, surface.closest("a[download]") !== null]);
}

const TEXT_TYPES = new Set(["email", "password", "search", "tel", "text", "textarea", "url"]);

/** Gives a plain text field the focus, with all its text selected. Returns whether it has. */
async function selectText(element) {
  const isPlain = element.matches(":is(input, textarea):read-write:not([role=listbox])")
    && TEXT_TYPES.has(element.type)
    && !element.closest(`[aria-disabled=true], [aria-readonly=true], ${EDITOR_ROOTS}`);
  if (!isPlain || !hasArea(element)) return false;
  element.focus();
  // A field may rewrite its text as it gets the focus, which drops the selection.
  await scheduler.postTask(() => {});
  if (!element.matches(":focus")) return false;
  element.select();
  return true;
}

/** Whether a native checkbox or radio button is ticked. */
function isTicked(element) {
  return element.matches("input:is([type=checkbox], [type=radio])") ? element.checked : null;
}

/** Each takes what `elementFor` does, and answers null if that finds nothing. */
const DIRECT = Object.fromEntries(
  Object.entries({exists: () => true, isTicked, selectText, spot}).map(([name, use]) =>
    [name, target => {
      try {
        const element = elementFor(target);
        return element && use(element, target);
      } finally {
        clearCaches();
      }
    }]));
