// What an element is called, after Accessible Name and Description Computation 1.2.

/** Stands for a password. No other code reads a field's value. */
const HIDDEN = "[hidden]";
const MAX_NAME_CHARS = 900, MAX_GUESS_CHARS = 40;

const NAMED_BY_CONTENT = words(`button cell checkbox columnheader gridcell heading link menuitem
  menuitemcheckbox menuitemradio option radio row rowheader switch tab tooltip treeitem`);
const NAMELESS = words(`caption code definition deletion emphasis iframe insertion mark paragraph
  strong subscript superscript term time`);
/** What they hold is no part of the name of what holds them, such as a tree item or a cell. */
const CONTAINERS = words(`alertdialog article dialog figure form grid group listbox main menu
  menubar navigation radiogroup tablist tabpanel toolbar tree treegrid`);
const ICON_CLASS = /icon.|.icon|^(fa|bi|mdi)-/i;
const RANGES = words("meter progressbar scrollbar slider spinbutton");
const CAPTIONS = new Map([["fieldset", "legend"], ["figure", "figcaption"], ["table", "caption"]]);
const BUTTON_TEXTS = {
  button: "", file: "Choose File", image: "Submit", reset: "Reset", submit: "Submit",
};

/** The text that each element gives to its ancestors' names, and the labels in each root. */
const spokenTexts = new Map(), labelsByRoot = new Map();

/** What is typed or set in an input or a text area, and null for other elements. */
function valueOf(element) {
  if (tagOf(element) !== "input" && tagOf(element) !== "textarea") return null;
  if (element.type === "password") return element.value && HIDDEN;
  return ["checkbox", "radio", "file"].includes(element.type) ? null : element.value;
}

/** What a field, a list or a gauge shows as its value. */
function shownValue(element, role) {
  const tag = tagOf(element);
  if (tag === "select") return role === "combobox" && element.selectedOptions[0]?.label;
  if (tag === "input" && element.type === "file")
    return [...element.files].map(({name}) => name).join(", ");
  if (tag === "progress" || tag === "meter")
    return element.position !== -1 && `${element.value} of ${element.max}`;
  const told = RANGES.has(role) && (element.ariaValueText ?? element.ariaValueNow);
  return told || role !== "button" && valueOf(element);
}

/** For a control that has no name: the text before a field, or what its markup calls an icon. */
function guessedName(element) {
  const isField = matches(element, "input, select, textarea");
  const before = element.previousElementSibling ?? element.closest("td")?.previousElementSibling;
  if (isField && before?.matches(":is(label:not([for]), td, th):not(:has(input, select))")) {
    const text = tidy(contentOf(before, {depth: 0}));
    if (text) return abridged(text);
  }
  const parts = [element, ...[...element.querySelectorAll("*")].slice(0, 5)];
  const first = read => parts.map(read).find(Boolean);
  const stem = url => url?.startsWith("data:") ? "" : url?.match(/([^/#?.]+)(\.\w+)?(\?.*)?$/)?.[1];
  const iconClass = part => [...part.classList].findLast(name => ICON_CLASS.test(name));
  if (editorShownBy(element)) return "code editor";
  if (matches(element, "audio, canvas, video")) return tagOf(element);
  const guess = first(part => part.getAttribute("title") || part.getAttribute("aria-label"))
    || first(part => part.getAttribute("data-icon") || part.getAttribute("data-testid"))
    || first(part => stem(part.getAttribute("src") ?? part.href?.baseVal))
    || !isField && first(iconClass)
    || element.getAttribute("name") || element.getAttribute("id")
    || stem(element.getAttribute("href")) || element.classList[0];
  return tidy(guess ?? "").slice(0, MAX_GUESS_CHARS).toWellFormed();
}

function nameOf(element, role) {
  if (NAMELESS.has(role)) return {name: ""};
  const given = givenName(element, {depth: 0});
  if (given) return {name: abridged(given)};
  const content = NAMED_BY_CONTENT.has(role) && tidy(contentOf(element, {depth: 0}));
  if (content) return {name: content, fromContent: true};
  return {name: abridged(lastResort(element))};
}

function abridged(text) {
  const name = tidy(text);
  return name.length > MAX_NAME_CHARS ? `${name.slice(0, MAX_NAME_CHARS).toWellFormed()}…` : name;
}

// A `path` tells how some text is reached: at what `depth`, and whether within a `label`. Of that
// it has the elements `seen`, and whether it is itself `hidden`, in which case all of it counts.

/** The name that attributes, labels or a caption give. */
function givenName(element, path) {
  const labelledBy = !path.label && element.hasAttribute("aria-labelledby");
  const quote = labels => labels.map(label => {
    const hidden = !lookOf(label).visible || label.closest("[aria-hidden=true]");
    const seen = new Set(label === element ? [] : [element]);
    return spokenText(label, {depth: path.depth + 1, label: {seen, hidden}});
  }).join(" ").trim();
  const given = labelledBy && quote(element.ariaLabelledByElements ?? [])
    || element.getAttribute("aria-label")?.trim();
  if (given) return given;

  const tag = tagOf(element);
  if (tag === "img") return element.alt.trim();
  if (tag === "option" || tag === "optgroup") return element.getAttribute("label")?.trim();
  if (element instanceof SVGElement) return element.querySelector(":scope > title")?.textContent;
  if (CAPTIONS.has(tag))
    return quote([...element.querySelectorAll(`:scope > ${CAPTIONS.get(tag)}`)])
      || element.getAttribute("summary");
  const labelled = !path.label && quote(labelsOf(element));
  if (labelled || tag !== "input" || !(element.type in BUTTON_TEXTS)) return labelled;
  return (element.type === "image" ? element.alt || element.title : valueOf(element))
    || BUTTON_TEXTS[element.type];
}

function lastResort(element) {
  return element.getAttribute("title") || element.getAttribute("placeholder") || "";
}

/** An element's own `labels` would search the whole document each time. */
function labelsOf(element) {
  if (!("labels" in element) && !tagOf(element).includes("-")) return [];
  const root = element.getRootNode();
  if (!labelsByRoot.has(root))
    labelsByRoot.set(root, Map.groupBy(root.querySelectorAll("label"), label => label.control));
  return labelsByRoot.get(root).get(element) ?? [];
}

/** What an element adds to the name of another, which holds it or is labelled by it. */
function spokenText(element, path) {
  if (path.depth > MAX_DEPTH || path.label?.seen.has(element)) return "";
  if (path.label) {
    path.label.seen.add(element);
    return speak(element, path);
  }
  if (!spokenTexts.has(element)) {
    spokenTexts.set(element, "");  // in case it owns one of its ancestors
    spokenTexts.set(element, speak(element, path));
  }
  return spokenTexts.get(element);
}

function speak(element, path) {
  const tag = tagOf(element);
  const hidden = !lookOf(element).visible || element.ariaHidden === "true";
  if (hidden && !path.label?.hidden) return "";
  const role = roleOf(element);
  if (role === "none" && tag === "img") return "";
  if (tag === "select") return [...element.selectedOptions].map(({label}) => label).join(" ");
  if (RANGES.has(role))
    return element.ariaValueText ?? element.ariaValueNow ?? valueOf(element) ?? "";
  const value = role === "button" ? null : valueOf(element);
  if (value !== null) return value;
  const isClosed = CONTAINERS.has(role) && !path.label;
  const text = givenName(element, path) || (isClosed ? "" : contentOf(element, path));
  return text.trim() ? text : lastResort(element) || text;
}

function contentOf(element, path) {
  const {before, after} = lookOf(element), deeper = {...path, depth: path.depth + 1};
  let text = before;
  for (const child of childrenOf(element)) {
    if (child instanceof Text) text += child.data;
    else text += lookOf(child).gap + spokenText(child, deeper) + lookOf(child).gap;
  }
  return text + after;
}
