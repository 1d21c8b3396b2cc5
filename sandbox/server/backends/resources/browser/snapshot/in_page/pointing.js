// What a person can see and point at: boxes, overlays, and elements that only a script makes live.
/* global lookOf, matches, tagOf, words */
/* exported askForListeners, clickability, coverTest, intersection, isEmpty, overlaps, scrollState,
   standsInFor, isConcealed, isShutAway */

const isEmpty = box => box.right <= box.left || box.bottom <= box.top;
const overlaps = (a, b) =>
  a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;

function intersection(a, b) {
  const {max, min} = Math;
  return {
    left: max(a.left, b.left), right: min(a.right, b.right),
    top: max(a.top, b.top), bottom: min(a.bottom, b.bottom),
  };
}

/** Such as ` [scroll=120/800]`: how far it is scrolled, of how far it can be. */
function scrollState(element, across, down) {
  const state = (name, at, most) => most > 1 ? ` [${name}=${Math.round(at)}/${most}]` : "";
  const {scrollTop, scrollHeight, clientHeight, scrollLeft, scrollWidth, clientWidth} = element;
  return (down ? state("scroll", scrollTop, scrollHeight - clientHeight) : "")
    + (across ? state("scroll-x", scrollLeft, scrollWidth - clientWidth) : "");
}

/** Whether it is a checkbox or the like that is styled away, to be worked by its label. */
function isConcealed(input) {
  if (!matches(input, "input:is([type=checkbox], [type=radio], [type=file])")) return false;
  const {visible, style} = lookOf(input), {width, height, right} = input.getBoundingClientRect();
  return !visible || width <= 1 || height <= 1 || right < 0 || style.pointerEvents === "none";
}

/** The concealed input that this element is the label of, or null. */
function standsInFor(element) {
  const control = tagOf(element) === "label" && element.control;
  return control && isConcealed(control) ? control : null;
}

/**
 * Whether the page has put it out of use, as it does with what is behind a modal. `aria-hidden` is
 * also put on decoration, which has no controls, and is forgotten on open dialogs, which are fixed.
 */
function isShutAway(element) {
  if (element.hasAttribute("inert")) return true;
  return element.ariaHidden === "true" && lookOf(element).style.position !== "fixed"
    && element.querySelector("a[href], button, input, select, textarea, [tabindex]") !== null;
}

/**
 * If an overlay fills the viewport, returns a function that tells whether an element is beneath it.
 * Call that in document order: what is out of view is taken to be like what came before it.
 */
function coverTest(viewport) {
  const fills = ({width, height}) => width >= viewport.right - 20 && height >= viewport.bottom - 20;
  const overlay = document.elementsFromPoint(viewport.right / 2, viewport.bottom / 2).find(each => {
    const {position, zIndex} = lookOf(each).style;
    return position === "fixed" && !(zIndex < 0) && fills(each.getBoundingClientRect());
  });
  if (!overlay) return null;
  let isCovered = false;
  return (element, box) => {
    if (overlay.contains(element)) return false;
    const seen = intersection(box, viewport);
    if (isEmpty(seen)) return isCovered;
    const stack = element.getRootNode()
      .elementsFromPoint((seen.left + seen.right) / 2, (seen.top + seen.bottom) / 2);
    const depth = stack.findIndex(each => each === element || element.contains(each));
    if (depth >= 0 && stack.includes(overlay)) isCovered = stack.indexOf(overlay) < depth;
    return isCovered;
  };
}

/** The elements that have a listener for the mouse, and those that have a handler property. */
const listening = new WeakSet(), handling = new WeakSet();
const noteListening = event => listening.add(event.composedPath()[0]);
const noteHandling = event => handling.add(event.composedPath()[0]);

/** Only the page's own world knows of its listeners: see page/in_page/activity.js. */
function askForListeners() {
  addEventListener("towline:listens", noteListening, true);
  addEventListener("towline:handles", noteHandling, true);
  dispatchEvent(new Event("towline:listeners"));
}

const HANDLERS = `[onclick], [ondblclick], [onmousedown], [onmouseup], [onpointerdown], [ondrop],
  [oncontextmenu], [onmouseenter], [onmouseover], [draggable=true], canvas,
  :is(audio, video)[controls]`;
const POINTING_CURSORS = words("pointer grab move zoom-in col-resize row-resize");
const ITEMS = words("li tr");
/** How many levels down a listener may be meant for the items that its element holds. */
const DELEGATION_DEPTH = 3;

/**
 * For an element that is no control by its role: "sure" if it takes clicks, "likely" if it does
 * unless something in it does, or "". It notes in `here` what its descendants need to know.
 */
function clickability(element, here) {
  const {cursor} = lookOf(element).style, {delegated, inControl} = here;
  const startsPointing = cursor !== here.cursor && POINTING_CURSORS.has(cursor);
  here.cursor = cursor;
  here.delegated = Math.max(0, delegated - 1);
  if (here.depth === 1) return "";
  // A framework listens at its root for the whole page.
  const isRoot = here.depth === 2 && !matches(element, "ul, ol, table")
    && element.getElementsByTagName("*").length > 20;
  const listens = listening.has(element) && !isRoot;
  if (listens) here.delegated = DELEGATION_DEPTH;
  if (handling.has(element) && !isRoot || matches(element, HANDLERS))
    return cursor === "text" ? "likely" : "sure";  // a field's frame only passes on the focus
  if (inControl) return listens ? "likely" : "";
  if (startsPointing) return "sure";
  if (listens || element.getAttribute("tabindex") === "0") return "likely";
  if (ITEMS.has(tagOf(element))) return delegated || cursor === "pointer" ? "likely" : "";
  return delegated === DELEGATION_DEPTH && isRepeated(element) ? "likely" : "";
}

function isRepeated(element) {
  const isAlike = other =>
    other?.localName === element.localName && other.classList[0] === element.classList[0];
  return matches(element, "div, span, td")
    && (isAlike(element.previousElementSibling) || isAlike(element.nextElementSibling));
}
