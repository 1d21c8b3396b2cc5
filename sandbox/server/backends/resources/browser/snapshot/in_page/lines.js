// Writes a tree as text: a node or a table row a line, with what it holds indented by a space.
/* global CELLS, HIDDEN, IN_VIEW, isText, scrollState, tagOf */
/* exported writeLines */

/** How many options of a drop-down list are told, unless the snapshot is verbose. */
const MAX_OPTIONS = 12;
const COVERED = "… the rest of the page is behind an overlay";

/**
 * Returns text, in pieces. After the line of each iframe comes `[ref, indent, flags, window]`, for
 * the gateway to put that document's tree there. Each line starts with a line break and its flags.
 */
function writeLines({nodes, hasCovered}, {indent, flags, verbose}, refOf) {
  const pieces = [], base = document.baseURI, page = document.scrollingElement;
  let text = indent && page ? scrollState(page, true, true) : "";

  function head(node) {
    const {element, role, name} = node;
    let line = (name ? `${role} ${quoted(name)}` : role) + node.states;
    if (node.hasRef) line += ` [ref=${refOf(node)}]`;
    if (verbose && role === "link" && element.hasAttribute("href"))
      line += ` [url=${quoted(linkFrom(base, element.getAttribute("href")))}]`;
    const hint = role === "textbox" && !node.children.length && element.getAttribute("placeholder");
    if (hint && hint !== name) line += ` [placeholder=${quoted(hint)}]`;
    if (role === "combobox" && tagOf(element) === "select") line += options(element, verbose);
    return line;
  }

  function inline(node) {
    if (isText(node)) return node.text === HIDDEN ? HIDDEN : quoted(node.text);
    const content = () => node.children.map(inline).join(node.role === "row" ? " | " : " ");
    if (CELLS.has(node.role) && !node.hasRef && !node.states) return content();
    return node.children.length ? `${head(node)}: ${content()}` : head(node);
  }

  function write(node, indent) {
    if (node.lines) return writePreformatted(node, indent);
    const isOneLine = isText(node) || node.role === "row" && fitsLine(node)
      || node.children.length === 1 && isText(node.children[0]) && !node.children[0].lines;
    if (isOneLine) return void (text += `\n${node.flags}${indent}${inline(node)}`);
    text += `\n${node.flags}${indent}${head(node)}`;
    if (node.role === "iframe" && node.hasRef && node.element.contentWindow) {
      const frame = [refOf(node), `${indent} `, node.flags, node.element.contentWindow];
      pieces.push(text.toWellFormed(), frame);
      text = "";
    }
    for (const child of node.children) write(child, `${indent} `);
  }

  function writePreformatted({lines, flags, box}, indent) {
    lines.forEach((line, index) => {
      const y = box?.height > innerHeight ? box.top + box.height * index / lines.length : 0;
      const own = y < 0 || y > innerHeight ? flags & ~IN_VIEW : flags;
      text += `\n${own}${indent}| ${line.replace(/(?!\t)[\p{Cc}\u2028\u2029]/gu, " ")}`;
    });
  }

  for (const node of nodes) write(node, indent);
  if (hasCovered) text += `\n${flags & IN_VIEW}${indent}${COVERED}`;
  return [...pieces, text.toWellFormed()];
}

/** A row that lays out a page, with tables or whole articles in it, is written node by node. */
function fitsLine(row) {
  const fits = node => isText(node) ? !node.lines
    : node.role !== "iframe" && node.role !== "row" && node.children.length <= 8
      && node.children.every(fits);
  return row.children.every(fits);
}

function options(select, verbose) {
  const labels = [...select.options]
    .filter(option => !option.hidden && !option.matches(":disabled"))
    .map(({label}) => quoted(label));
  const more = verbose ? 0 : labels.length - MAX_OPTIONS;
  if (more > 1) labels.splice(MAX_OPTIONS, Infinity, `… ${more} more`);
  return ` [options=${labels.join()}]`;
}

/** As JSON, and with nothing that could be taken for a line break. */
function quoted(text) {
  const escaped = control => `\\u${control.charCodeAt().toString(16).padStart(4, "0")}`;
  return JSON.stringify(text).replace(/[\x7f-\x9f\u2028\u2029]/g, escaped);
}

/** A link's address, shortened so that it still leads there from the tab's page. */
function linkFrom(base, href) {
  const url = URL.parse(href, base);
  if (!url) return href;
  const full = url.href, short = [];
  if (url.protocol === "data:") return full.replace(/,[^]*/, ",…");
  if (window !== top) return full;
  if (full.startsWith(base) && !href.startsWith("/")) short.push(full.slice(base.length));
  if (base.startsWith(`${url.origin}/`)) short.push(full.slice(url.origin.length));
  const leadsThere = form => form === href || URL.parse(form, base)?.href === full;
  return short.find(leadsThere) ?? full;
}
