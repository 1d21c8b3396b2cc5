// Readies an element for the mouse or for keys, if that takes no waiting: see page/direct.py.
/* global EDITOR_ROOTS, clearCaches, elements, hasArea, hasChanged, isReady, surfaceOf */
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

/** Its middle and whether it is in a link that downloads, or "scrolled" if it had to be. */
function spot(element) {
  const surface = isReady(element) ? element : surfaceOf(element);
  const {x, y, width, height} = surface.getBoundingClientRect();
  if (!isReady(surface)) {
    surface.scrollIntoViewIfNeeded();
    const moved = surface.getBoundingClientRect();
    return moved.x === x && moved.y === y ? null : "scrolled";
  }
  return JSON.stringify([x + width / 2, y + height / 2, surface.closest("a[download]") !== null]);
}

const TEXT_TYPES = new Set(["email", "password", "search", "tel", "text", "textarea", "url"]);

/** Gives a plain text field the focus, with all its text selected. Returns whether it has. */
function selectText(element) {
  const isPlain = element.matches(":is(input, textarea):read-write:not([role=listbox])")
    && TEXT_TYPES.has(element.type)
    && !element.closest(`[aria-disabled=true], [aria-readonly=true], ${EDITOR_ROOTS}`);
  if (!isPlain || !hasArea(element)) return false;
  element.select();
  element.focus();
  return element.matches(":focus");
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
        return element && use(element);
      } finally {
        clearCaches();
      }
    }]));
