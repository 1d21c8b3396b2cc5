// Builds a document's accessibility tree, and prunes what would tell a reader nothing new.

/** Their names are kept even if their children spell them out, as cells are found by them. */
const HEADERS = words("columnheader rowheader");

const isText = child => typeof child === "string";

/** Returns the top nodes, and all that can be pointed at, pruned or not, in document order. */
function buildTree() {
  const seen = new Set(), targets = [];
  const focused = document.hasFocus() && document.activeElement;

  /** Adds what an element shows to `parent`. `above` is what it inherits. */
  function add(element, parent, above) {
    if (seen.has(element) || above.depth >= MAX_DEPTH) return;
    seen.add(element);
    const look = lookOf(element);
    if (!look.rendered) return;
    const muted = element.ariaHidden === "true", disabled = element.ariaDisabled;
    const here = {
      depth: above.depth + 1,
      muted: muted || above.muted,
      disabled: disabled === "true" || above.disabled && disabled !== "false",
      pointer: above.pointer,
    };
    const visible = look.visible && (!here.muted || hasArea(element));
    const children = childrenOf(element);
    const node = visible && describe(element, children, here);
    if (node && muted) node.states += " [aria-hidden]";

    const holder = node || parent;
    holder.children.push(look.gap + look.before);
    for (const child of children) {
      if (child instanceof Element) add(child, holder, here);
      else if (visible) holder.children.push(child.data);
    }
    holder.children.push(look.after + look.gap);
    if (node) adopt(parent, node);
  }

  function describe(element, children, here) {
    const role = roleOf(element), {style, display} = lookOf(element);
    const isPhrase = display === "inline" && children.length === 1
      && children[0] instanceof Text;
    if (role === "none" || role === "generic" && (isPhrase || display === "contents")) return null;
    const {name, fromContent} = here.muted ? {name: ""} : nameOf(element, role);
    const value = valueOf(element);
    const node = {
      element,
      role,
      name: fromContent && name.length > MAX_NAME_CHARS ? "" : name,  // its children say it
      fromContent,
      states: statesOf(element, role, {active: element === focused, disabled: here.disabled}),
      isTarget: (role === "iframe" || style.pointerEvents !== "none") && hasArea(element),
      children: value ? [value] : [],
      // Among its descendants: whether any has text for its name, and whether any such is only a
      // box of text, which is read more easily as part of the name.
      isSpelled: false,
      hasScraps: false,
    };
    if (node.isTarget) {
      targets.push(node);
      // A ref is for this element only while it is the same thing to a reader.
      node.mark = {role, name, muted: here.muted};
      node.pointer = style.cursor === "pointer";
      node.startsPointer = node.pointer && !here.pointer;
      here.pointer ||= node.pointer;
    }
    return node;
  }

  const top = {children: []}, root = document.body ?? document.documentElement;
  if (root) add(root, top, {depth: 0});
  return {nodes: joinTexts(top.children), targets};
}

/** Gives `parent` a finished node, or only its children, or nothing. */
function adopt(parent, node) {
  const isScrap = node.role === "generic" && !node.hasNodes;
  const children = node.children = joinTexts(node.children);
  if (children.length === 1 && children[0] === node.name) children.pop();
  if (node.fromContent) {
    if (node.isSpelled && !node.hasScraps && !HEADERS.has(node.role)) node.name = "";
    else node.hasScraps = false;
  }
  const speaks = node.isTarget && /\S/.test(spokenTexts.get(node.element) ?? "")
    && !matches(node.element, "svg:not([aria-label])");  // an icon's button keeps its name
  parent.hasNodes = true;
  parent.isSpelled ||= speaks || node.isSpelled;
  parent.hasScraps ||= speaks && isScrap || node.hasScraps;

  const isBlank = !node.name && !children.length;
  if (isBlank && !node.startsPointer && (node.role === "img" || node.role === "generic")) return;
  if (node.role === "generic") {
    if (children.length === 1 && isPlainText(children[0])) node.children = children[0].children;
    const said = node.name ? !children.length && node.name : isPlainText(node) && node.children[0];
    if (said === parent.name && !node.states) return void (parent.hasScraps ||= speaks);
    if (!node.name && node.children.length === 1 && node.children[0].isTarget)
      return void parent.children.push(node.children[0]);
  }
  parent.children.push(node);
}

function isPlainText(node) {
  return node.role === "generic" && !node.name && !node.states
    && node.children.length === 1 && isText(node.children[0]);
}

function joinTexts(children) {
  const joined = [];
  let text = "";
  for (const child of [...children, null]) {
    if (isText(child)) {
      text += child;
      continue;
    }
    if (text &&= tidy(text)) joined.push(text);
    if (child) joined.push(child);
    text = "";
  }
  return joined;
}
