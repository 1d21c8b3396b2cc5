// Takes a document's snapshot, and remembers which element each ref in it means.

const marks = new WeakMap();
/** What this document's refs start with, once it has any. No other document's do. */
let prefix = null;
let count = 0;
let elements = new Map();
/** DevTools keeps whatever it is given until the document goes, so it is always given this. */
const answer = [];

/** Answers Playwright's selector engine, which lives in another world: see REF_ENGINE. */
function pointOut({detail}) {
  const [ref, onlyUnchanged] = detail.split(" "), element = elements.get(ref);
  if (element && !(onlyUnchanged && hasChanged(element)))
    element.dispatchEvent(new Event("towline:here", {composed: true}));
}

/** Whether it has become another thing since the snapshot, as a list's reused rows do. */
function hasChanged(element) {
  const mark = marks.get(element);
  try {
    const role = roleOf(element);
    return role !== mark.role || !mark.muted && nameOf(element, role).name !== mark.name;
  } finally {
    clearCaches();
  }
}

function clearCaches() {
  for (const cache of [looks, spokenTexts, labelsByRoot]) cache.clear();
}

/** Returns the document's prefix and then the pieces of its YAML, or null if that is too long. */
function snapshot(unusedPrefix, indent, maxChars) {
  try {
    const {nodes, targets} = buildTree();
    elements = new Map();
    for (const node of targets) {
      const {mark} = node, last = marks.get(node.element);
      const isSame = last?.role === mark.role && last.name === mark.name;
      mark.ref = isSame ? last.ref : `${prefix ??= unusedPrefix}e${++count}`;
      marks.set(node.element, mark);
      elements.set(node.ref = mark.ref, node.element);
    }
    addEventListener("towline:find", pointOut);  // each time, as document.open() removes it
    const pieces = writeYaml(nodes, indent);
    if (pieces.reduce((chars, piece) => chars + piece.length, 0) > maxChars) return null;
    answer.splice(0, Infinity, prefix, ...pieces);
    return answer;
  } finally {
    clearCaches();
  }
}
