// Builds a document's tree: its text, its controls, and as much structure as a reader needs.

const TARGET_ROLES = words(`button checkbox combobox iframe link menuitem menuitemcheckbox
  menuitemradio option radio searchbox slider spinbutton switch tab textbox treeitem`);
/** These have refs too, so that a snapshot or a screenshot can be of one. */
const REGIONS = words("alertdialog dialog form grid main table");
/** Unless they have a name, a state or a ref, only what is in them is told. */
const PLAIN = words(`caption code definition emphasis generic list mark none paragraph rowgroup
  separator strong term time`);
const CELLS = words("cell columnheader gridcell rowheader");
/** Their content is what was entered, so it is told even if their name says the same. */
const FIELDS = words("combobox searchbox textbox");
/** A line's flags: whether it is in the viewport, and whether in the element that was asked for. */
const IN_VIEW = 1, IN_SCOPE = 2;
/** Ends a run of text. */
const BREAK = {};

const isText = child => child.text !== undefined;

/**
 * Returns the top nodes, and whether an overlay hides others. `scope` is the element that was asked
 * for, and `outerFlags` are those of the iframe that holds this document.
 */
function buildTree(scope, outerFlags) {
  const seen = new Set(), range = new Range();
  const focused = document.hasFocus() && document.activeElement;
  const viewport = {left: 0, top: 0, right: innerWidth, bottom: innerHeight};
  const isCovered = coverTest(viewport);
  /** The nodes and the pieces of text that have no parent yet. */
  const loose = [];
  let targets = 0, hasCovered = false, modal = null;

  const flagsAt = (box, {clip, inScope}) =>
    (overlaps(box, clip) ? outerFlags & IN_VIEW : 0) | (inScope ? IN_SCOPE : 0);

  /** Adds what an element shows to `loose`. `above` is what it inherits. */
  function add(element, above) {
    if (seen.has(element) || above.depth >= MAX_DEPTH) return;
    seen.add(element);
    const look = lookOf(element), tag = tagOf(element);
    if (!look.rendered || isShutAway(element)) return;
    if (tag === "br") return void loose.push(above.keepsLines ? {text: "\n"} : BREAK);
    if (tag === "input" && isConcealed(element) && labelsOf(element).some(hasArea)) return;
    const editor = editorShownBy(element);
    if (above.inEditor && !editor && matches(element, `${EDITOR_INPUTS}, ${EDITOR_TRIM}`)) return;
    const box = boxOf(element), here = inherit(element, box, above);
    if (!here) return;

    const start = loose.length, targetsBefore = targets;
    const control = standsInFor(element), role = editor ? "textbox" : roleOf(element);
    const isControl = TARGET_ROLES.has(role);
    let visible = look.visible && !here.isCollapsed;
    if (visible && isCovered?.(element, box)) {
      visible = false;
      hasCovered ||= isControl || !element.firstElementChild && /\S/.test(element.textContent);
    }
    let clicks = clickability(element, here);
    if (tag === "label" && element.control) {
      clicks = "";
      here.inControl = true;
      const labelled = element.control;
      if (control || lookOf(labelled).visible) here.said = nameOf(labelled, roleOf(labelled)).name;
    }
    here.inControl ||= isControl;
    const flags = flagsAt(box, here);
    const scroll = editor ? "" : clipTo(element, box, here);

    if (control && visible) {
      const node = describe(control, roleOf(control), {...here, flags, box}, []);
      loose.push(offer(node));
    }
    const addText = (text, textNode) => {
      if (!visible || !text) return;
      // A label's text is told as its field's name.
      if (here.said && /\S/.test(text) && (here.isMuted || here.said.includes(tidy(text)))) return;
      let where = box;
      if (textNode && box.height > viewport.bottom && /\S/.test(text)) {
        range.selectNode(textNode);
        where = range.getBoundingClientRect();
      }
      loose.push({text, keepsLines: here.keepsLines, flags: flagsAt(where, here), box: where});
    };
    const edge = look.display.startsWith("inline") || look.display === "contents"
      ? {text: look.gap} : BREAK;
    loose.push(edge);
    addText(look.before);
    if (!editor && !(tag === "select" && role === "combobox")) {
      for (const child of childrenOf(element)) {
        if (child instanceof Element) add(child, here);
        else addText(child.data, child);
      }
    }
    addText(look.after);
    loose.push(edge);

    const hasTargets = targets > targetsBefore;
    const canPoint = !isEmpty(box) && (role === "iframe" || look.style.pointerEvents !== "none");
    const isClickable = !isControl && canPoint
      && (clicks === "sure" || clicks === "likely" && !hasTargets);
    const isPlain = PLAIN.has(role) && !isClickable && !scroll
      && (NAMELESS.has(role) || role === "none" || !matches(element, LABELLED));
    if (isPlain || !visible && !hasTargets || isControl && !canPoint && here.isMuted) return;

    const children = joinTexts(loose.splice(start));
    const only = children.length === 1 && children[0];
    if (isClickable && PLAIN.has(role) && only.isTarget && !scroll) return void loose.push(only);
    // A control's one part may be what listens for it.
    const parts = isControl && only.role === "clickable" ? only.children : children;
    const node = describe(element, role, {...here, flags, box}, parts, isClickable);
    node.states += scroll;
    if (visible && (isControl && canPoint || isClickable)) offer(node);
    else if (scroll || REGIONS.has(role) && node.children.length) node.hasRef = true;
    if (tag === "dialog" && matches(element, ":modal") && !modal?.element.contains(focused || null))
      modal = node;
    loose.push(...pruned(node));
  }

  /** What holds for an element and is passed down. Null if it is fixed outside the viewport. */
  function inherit(element, box, above) {
    const {style} = lookOf(element), {position} = style, disabled = element.ariaDisabled;
    const here = {...above, depth: above.depth + 1};
    if (position === "fixed") {
      if (!isEmpty(box) && !overlaps(box, viewport) && element.offsetParent === null) return null;
      Object.assign(here, {clip: viewport, isCollapsed: false});
    } else if (position === "absolute") Object.assign(here, above.positioned);
    here.isPositioned = position !== "static";
    here.disabled = disabled === "true" || above.disabled && disabled !== "false";
    here.isMuted ||= element.ariaHidden === "true";
    here.inScope ||= element === scope;
    here.inEditor ||= matches(element, EDITOR_ROOTS);
    here.keepsLines = style.whiteSpaceCollapse !== "collapse";
    return here;
  }

  /** Notes how an element clips its content, and returns its state if it can be scrolled. */
  function clipTo(element, box, here) {
    const {style, display} = lookOf(element), {overflow} = style;
    // The body's overflow is the viewport's, unless the root has one.
    const clips = overflow !== "visible" && display !== "inline" && display !== "contents"
      && (here.depth > 1 || lookOf(document.documentElement).style.overflow !== "visible");
    if (clips && !overflow.includes("visible")) {
      here.clip = intersection(here.clip, box);
      here.isCollapsed ||= isEmpty(box);
    }
    // An absolute element is not clipped by what lies between it and its positioned ancestor.
    if (here.isPositioned) here.positioned = {clip: here.clip, isCollapsed: here.isCollapsed};
    if (!clips || here.isCollapsed || here.inEditor || TARGET_ROLES.has(roleOf(element))) return "";
    const [across, down = across] = overflow.split(" ").map(way => /auto|scroll/.test(way));
    return across || down ? scrollState(element, across, down) : "";
  }

  function describe(element, role, here, children, isClickable = false) {
    const input = editorShownBy(element) && inputOfEditor(element), subject = input || element;
    const isNameless = CELLS.has(role) || role === "row";
    let {name, fromContent} = isNameless ? {name: ""} : nameOf(subject, role);
    const isGeneric = PLAIN.has(role) || role === "listitem" || role === "img";
    if (isClickable && isGeneric && children.length === 1 && isText(children[0])
        && !children[0].lines && !matches(element, LABELLED)) {
      name = children[0].text;
      fromContent = true;
    }
    if (name.length > MAX_NAME_CHARS && fromContent) name = "";  // its children say it
    const isSaid = child => !child.hasRef && !child.lines && (
      isText(child) ? child.text === name || fromContent && name.includes(child.text)
      : (child.role === "img" || child.role === "heading" && fromContent)
        && !child.children.length && name.includes(child.name));
    const value = input ? editorText(element) : shownValue(element, role);
    const active = subject === focused;
    const states = statesOf(subject, role, {active, disabled: here.disabled, isClickable});
    return {
      element,
      role: isClickable && isGeneric ? "clickable" : role,
      name,
      states,
      flags: here.flags,
      box: here.box,
      children: value ? [textOf(value, true, here.flags)]
        : FIELDS.has(role) || !name ? children : children.filter(child => !isSaid(child)),
    };
  }

  /** Gives it a ref, unless it is disabled, and a name if it has nothing else to show. */
  function offer(node) {
    targets++;
    node.isTarget = true;
    node.hasRef = !node.states.includes("[disabled]");
    const isBlank = FIELDS.has(node.role) || !node.children.length;
    if (!node.name && isBlank && node.role !== "iframe" && !CELLS.has(node.role))
      node.name = guessedName(node.element);
    return node;
  }

  const root = document.body ?? document.documentElement;
  const positioned = {clip: viewport, isCollapsed: false};
  const inScope = Boolean(outerFlags & IN_SCOPE) || scope === document.documentElement;
  if (root) add(root, {depth: 0, delegated: 0, inScope, positioned, ...positioned});
  return modal ? {nodes: [modal], hasCovered: true} : {nodes: joinTexts(loose), hasCovered};
}

/** What stands for a node in its parent: itself, only its one child, or nothing. */
function pruned(node) {
  const {role, name, children} = node;
  if (node.hasRef || node.isTarget || CELLS.has(role)) return [node];
  if (role === "heading" && children.length === 1 && children[0].name === name) node.name = "";
  if (!children.length) {
    const isUnseen = role === "group" || role !== "img" && isEmpty(node.box);
    return name && !isUnseen || role === "progressbar" ? [node] : [];
  }
  if (role === "generic" && children.length === 1 && children[0].name === name) return children;
  const isWrapper = !name && !node.states && children.length === 1
    && (role === "listitem" || role === "group");
  return isWrapper ? [BREAK, children[0], BREAK] : [node];
}

/** A text node. It has `lines` if its line breaks or its indentation are shown. */
function textOf(raw, keepsLines, flags, box) {
  const node = {text: tidy(raw), flags, box, isWhole: true};
  const kept = keepsLines && raw.replace(/^\s*\n/, "").trimEnd();
  if (kept && /\n|^\s\s|^\t/.test(kept)) node.lines = kept.split("\n");
  return node;
}

/** Joins the pieces of text that run on from each other. */
function joinTexts(pieces) {
  const joined = [];
  let raw = "", flags = 0, first = null;
  for (const piece of [...pieces, BREAK]) {
    if (isText(piece) && !piece.isWhole) {
      raw += piece.text;
      if (piece.box && /\S/.test(piece.text)) {
        first ??= piece;
        flags |= piece.flags;
      }
      continue;
    }
    const text = first && textOf(raw, first.keepsLines, flags, first.box);
    if (text?.text) joined.push(text);
    if (piece !== BREAK) joined.push(piece);
    [raw, flags, first] = ["", 0, null];
  }
  return joined;
}
