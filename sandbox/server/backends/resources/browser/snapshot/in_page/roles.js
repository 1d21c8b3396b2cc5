// An element's role and states, after WAI-ARIA 1.2 and the HTML Accessibility API Mappings.

const TAG_ROLES = new Map(Object.entries({
  aside: "complementary", datalist: "listbox", dd: "definition", del: "deletion", details: "group",
  dfn: "term", dt: "term", em: "emphasis", fieldset: "group", frame: "iframe", h1: "heading",
  h2: "heading", h3: "heading", h4: "heading", h5: "heading", h6: "heading", hr: "separator",
  ins: "insertion", li: "listitem", menu: "list", nav: "navigation", ol: "list", optgroup: "group",
  output: "status", p: "paragraph", progress: "progressbar", sub: "subscript", sup: "superscript",
  summary: "button", svg: "img", tbody: "rowgroup", textarea: "textbox", tfoot: "rowgroup",
  thead: "rowgroup", tr: "row", ul: "list",
}));
const OWN_ROLE_TAGS = words(`article blockquote button caption code dialog figure iframe main mark
  math meter option search strong table time`);
const INPUT_ROLES = {
  button: "button", checkbox: "checkbox", file: "button", image: "button", number: "spinbutton",
  radio: "radio", range: "slider", reset: "button", search: "searchbox", submit: "button",
};
const ROLES = words(`alert alertdialog application article banner blockquote button caption cell
  checkbox code columnheader combobox complementary contentinfo definition deletion dialog directory
  document emphasis feed figure form generic grid gridcell group heading img insertion link list
  listbox listitem log main mark marquee math menu menubar menuitem menuitemcheckbox menuitemradio
  meter navigation none note option paragraph presentation progressbar radio radiogroup region row
  rowgroup rowheader scrollbar search searchbox separator slider spinbutton status strong subscript
  superscript switch tab table tablist tabpanel term textbox time timer toolbar tooltip tree
  treegrid treeitem`);
/** The roles that can be disabled. */
const CONTROLS = words(`application button checkbox columnheader combobox grid gridcell group link
  listbox menu menubar menuitem menuitemcheckbox menuitemradio option radio radiogroup row rowheader
  scrollbar searchbox separator slider spinbutton switch tab tablist textbox toolbar tree treegrid
  treeitem`);
/** The parts of a list or table, which have no role if the whole is only there for layout. */
const PARTS = words("dd dt li tbody td tfoot th thead tr");
const WHOLES = "dl, ol, table, tbody, tfoot, thead, tr, ul";
const LABELLED = "[aria-label], [aria-labelledby]";
const SECTIONS = `article, aside, main, nav, section, [role=article], [role=complementary],
  [role=main], [role=navigation], [role=region]`;
const NEVER_DECORATION = `${LABELLED}, [aria-describedby], [aria-live], [tabindex], a[href], button,
  iframe, input, select, textarea`;

/** "none" if it only holds others in place. */
function roleOf(element) {
  const tag = tagOf(element);
  if (tag === "iframe") return tag;
  const given = element.getAttribute("role")?.toLowerCase().split(/\s+/).find(r => ROLES.has(r));
  if (given === "none" || given === "presentation") {
    if (!matches(element, NEVER_DECORATION)) return "none";
  } else if (given) return given;
  if (PARTS.has(tag) && element.parentElement?.matches(WHOLES))
    if (roleOf(element.parentElement) === "none") return "none";
  return TAG_ROLES.get(tag) ?? (OWN_ROLE_TAGS.has(tag) ? tag : roleInContext(element, tag));
}

function roleInContext(element, tag) {
  switch (tag) {
    case "a":
      return element.hasAttribute("href") ? "link" : "generic";
    case "img":
      return matches(element, `[alt=""]:not([title], ${NEVER_DECORATION})`) ? "none" : "img";
    case "input": {
      const role = INPUT_ROLES[element.type] ?? "textbox";
      return element.list && role.endsWith("box") ? "combobox" : role;
    }
    case "select":
      return element.multiple || element.size > 1 ? "listbox" : "combobox";
    case "form":
    case "section":
      return !matches(element, LABELLED) ? "generic" : tag === "form" ? "form" : "region";
    case "header":
    case "footer":
      return element.closest(SECTIONS) ? "generic" : tag === "header" ? "banner" : "contentinfo";
    case "td":
      return element.closest("table")?.getAttribute("role")?.endsWith("grid") ? "gridcell" : "cell";
    case "th": {
      if (element.scope) return element.scope.startsWith("row") ? "rowheader" : "columnheader";
      const isData = cell =>
        cell?.localName === "td" && (cell.firstElementChild || cell.textContent.trim());
      const neighbours = [element.previousElementSibling, element.nextElementSibling];
      return neighbours.some(isData) ? "rowheader" : "columnheader";
    }
    default:
      return element.hasAttribute("contenteditable") && element.isContentEditable
        ? "textbox" : "generic";
  }
}

/** Such as ` [checked] [disabled]`. `disabled` is what its ancestors' `aria-disabled` says. */
function statesOf(element, role, {active, disabled, isClickable}) {
  const tag = tagOf(element);
  const aria = name => element.getAttribute(`aria-${name}`)?.toLowerCase();
  const flag = (name, value) =>
    value === true || value === "true" ? ` [${name}]`
    : value === "mixed" || value === "grammar" || value === "spelling" ? ` [${name}=${value}]` : "";
  const level = /^h[1-6]$/.test(tag) ? tag[1] : parseInt(aria("level"));
  const focus = flag("active", active), rank = level > 0 ? ` [level=${level}]` : "";
  if (!CONTROLS.has(role) && !isClickable) return focus + rank;
  const ticks = tag === "input" && (element.type === "checkbox" || element.type === "radio");
  const checked = !ticks ? aria("checked") : element.indeterminate ? "mixed" : element.checked;
  const failsItsForm = "validity" in element && matches(element, ":user-invalid");
  const expanded = tag === "summary" ? `${element.parentElement?.open}` : aria("expanded");
  const isFormatted = tag === "input" && /date|time|month|week|color|file/.test(element.type);
  return (isFormatted ? ` [type=${element.type}]` : "")
    + flag("checked", checked)
    + flag("current", aria("current") && aria("current") !== "false")
    + flag("disabled", disabled || tag !== "fieldset" && matches(element, ":disabled"))
    + flag("expanded", expanded)
    + flag("collapsed", expanded === "false" && role !== "combobox")
    + focus
    + flag("invalid", failsItsForm || aria("invalid"))
    + rank
    + flag("pressed", aria("pressed"))
    + flag("readonly", element.readOnly === true || aria("readonly"))
    + flag("required", element.required === true || aria("required"))
    + flag("selected", tag === "option" ? element.selected : aria("selected"))
    + (/^(a|de)scending$/.test(aria("sort")) ? ` [sort=${aria("sort")}]` : "");
}
