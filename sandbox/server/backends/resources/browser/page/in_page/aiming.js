// Where to put the pointer so that a click reaches an element, and not what is in or over it.
/* exported freePoint, surfaceOf */

const TAKES_CLICKS = `a[href], button, input, select, textarea, summary, [onclick], [role=button],
  [role=checkbox], [role=link], [role=menuitem], [role=option], [role=treeitem]`;

function reaches(element, x, y) {
  return actsFor(element, element.getRootNode().elementFromPoint(x, y));
}

/** Whether a click on `hit` is one on the element. */
function actsFor(element, hit) {
  if (!element.contains(hit)) return false;
  const taker = hit.closest(TAKES_CLICKS);
  if (taker && !taker.contains(element) && taker !== element.control) return false;
  // A control's parts act for it. Those of a card or the like may each do something else.
  if (element.matches(`a, button, label, summary, [role]:not([role=row])`)) return true;
  for (let part = hit; part !== element; part = part.parentElement)
    if (isClickable(part)) return false;
  return true;
}

/** Whether a snapshot has called it `clickable`. That script answers from another world. */
function isClickable(element) {
  return !element.dispatchEvent(new Event("towline:clickable", {cancelable: true, composed: true}));
}

/**
 * What a person clicks to work it: the label of a checkbox or the like that is styled away, or the
 * content of an element that has no box of its own.
 */
function surfaceOf(element) {
  const hasArea = each => {
    const {width, height} = each.getBoundingClientRect();
    return width > 1 && height > 1;
  };
  if (!element.matches("input:is([type=checkbox], [type=radio], [type=file])"))
    return hasArea(element) ? element : [...element.children].find(hasArea) ?? element;
  const {x, y, width, height} = element.getBoundingClientRect();
  if (hasArea(element) && reaches(element, x + width / 2, y + height / 2)) return element;
  return [...element.labels].find(hasArea) ?? element;
}

/** Brings it into view. Returns a point that reaches it, from its padding's corner, or null. */
function freePoint(element) {
  element.scrollIntoViewIfNeeded();
  const whole = element.getBoundingClientRect(), fractions = [0.5, 0.25, 0.75, 0.04, 0.96];
  for (const box of element.getClientRects()) {
    const left = Math.max(box.left, 0), width = Math.min(box.right, innerWidth) - left;
    const top = Math.max(box.top, 0), height = Math.min(box.bottom, innerHeight) - top;
    for (const down of fractions) {
      for (const across of fractions) {
        const x = left + width * across, y = top + height * down;
        if (reaches(element, x, y))
          return {x: x - whole.left - element.clientLeft, y: y - whole.top - element.clientTop};
      }
    }
  }
  return null;
}
