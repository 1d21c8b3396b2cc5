// Takes a document's snapshot, and remembers which element each ref in it means.

/** For each element that has had a ref: that, and the `identity` that it was for. */
const issued = new WeakMap();
/** What this document's refs start with, once it has any. No other document's do. */
let prefix = null;
let count = 0;
/** A weak reference for each ref. It outlasts snapshots, so a ref works again after a modal. */
const elements = new Map();
/** The element that the next snapshot is to be of. */
let scope = null;
/** DevTools keeps whatever it is given until the document goes, so it is always given this. */
const answer = [];

/** Answers Playwright's selector engine, which lives in another world: see REF_ENGINE. */
function pointOut({detail}) {
  const [ref, onlyUnchanged] = detail.split(" "), element = elements.get(ref)?.deref();
  if (element && !(onlyUnchanged && hasChanged(element)))
    element.dispatchEvent(new Event("towline:here", {composed: true}));
}

/** Answers page/in_page/aiming.js, which keeps a click on an element off those that it holds. */
function tellIfClickable(event) {
  if (issued.get(event.composedPath()[0])?.role === "clickable") event.preventDefault();
}

function noteScope(event) {
  scope = event.composedPath()[0];
}

/** What an element is to a reader. A ref is for it only while that stays the same. */
function identityOf(element, isClickable) {
  const role = roleOf(element);
  const content = isClickable ? tidy(contentOf(element, {depth: 0})) : "";
  return `${role} ${nameOf(element, role).name} ${content.slice(0, MAX_NAME_CHARS)}`;
}

/** Whether it has become another thing since the snapshot, as a list's reused rows do. */
function hasChanged(element) {
  const {identity, isClickable} = issued.get(element);
  try {
    return identityOf(element, isClickable) !== identity;
  } finally {
    clearCaches();
  }
}

function clearCaches() {
  for (const cache of [looks, spokenTexts, labelsByRoot]) cache.clear();
}

/** Returns the document's title, its prefix and the pieces of its text, or null if too long. */
function snapshot(request) {
  const inView = [];

  function refOf(node) {
    if (node.ref) return node.ref;
    const {element} = node, last = issued.get(element);
    // What holds controls is still the same thing when they change.
    const isClickable = node.role === "clickable" && node.children.every(isText);
    if (last && last.identity === identityOf(element, last.isClickable)) node.ref = last.ref;
    else {
      elements.delete(last?.ref);
      node.ref = `${prefix ??= request.unusedPrefix}e${++count}`;
      const identity = identityOf(element, isClickable);
      issued.set(element, {ref: node.ref, role: node.role, identity, isClickable});
      elements.set(node.ref, new WeakRef(element));
    }
    if (node.isTarget && node.flags & IN_VIEW) inView.push(node);
    return node.ref;
  }

  try {
    eraseMarks();
    // Each time, as document.open() removes them.
    addEventListener("towline:find", pointOut);
    addEventListener("towline:scope", noteScope, true);
    addEventListener("towline:clickable", tellIfClickable, true);
    askForListeners();
    for (const [ref, element] of elements) if (!element.deref()) elements.delete(ref);
    const pieces = writeLines(buildTree(scope, request.flags), request, refOf);
    if (pieces.reduce((chars, piece) => chars + piece.length, 0) > request.maxChars) return null;
    if (request.marked && inView.length) drawMarks(inView);
    answer.splice(0, Infinity, document.title.slice(0, 1000).toWellFormed(), prefix, ...pieces);
    return answer;
  } finally {
    scope = null;
    clearCaches();
  }
}
