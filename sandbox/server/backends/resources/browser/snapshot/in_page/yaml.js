// Writes a tree as YAML, one node a line.

/** Text that YAML would take for something else. */
const AMBIGUOUS = new RegExp(
  "^[-\\s&*[\\],?!>|@\"'#%]|\\s$|[\\x00-\\x1f\\x7f-\\x9f\\u2028\\u2029{}`]|:(\\s|$)|\\s#"
    + "|^(y|n|yes|no|true|false|on|off|null|~|\\+?\\.(inf|nan))$",
  "i",
);

/**
 * Returns text, in pieces. After the line of each iframe comes `[ref, indent, window]`, for the
 * gateway to put that document's tree there. Each line starts with a line break.
 */
function writeYaml(nodes, indent) {
  const pieces = [], base = document.baseURI;
  let text = indent && `:\n${indent}- /baseURI: ${scalar(shortened(base))}`;

  function write(node, indent, inPointer) {
    if (isText(node)) return void (text += `\n${indent}- text: ${scalar(node)}`);
    const {element, role, name, ref, children} = node, inner = `${indent}  `;
    let key = name ? `${role} ${JSON.stringify(name)}` : role;
    const quoted = key !== role && AMBIGUOUS.test(key);
    key += node.states + (ref ? ` [ref=${ref}]` : "");
    if (node.pointer && !inPointer) key += " [cursor=pointer]";
    text += `\n${indent}- ${quoted ? `'${key.replaceAll("'", "''")}'` : key}`;
    if (role === "iframe") {
      if (ref && element.contentWindow) {
        pieces.push(text.toWellFormed(), [ref, inner, element.contentWindow]);
        text = "";
      }
      return;
    }
    const href = role === "link" ? element.getAttribute("href") : null;
    const hint = role === "textbox" && element.getAttribute("placeholder");
    const property = href !== null ? `/url: ${scalar(linkFrom(base, href))}`
      : hint && hint !== name && `/placeholder: ${scalar(hint)}`;
    if (!property && children.length === 1 && isText(children[0])) {
      text += `: ${scalar(children[0])}`;
    } else if (property || children.length) {
      text += property ? `:\n${inner}- ${property}` : ":";
      for (const child of children) write(child, inner, inPointer || node.pointer);
    }
  }

  for (const node of nodes) write(node, indent);
  return [...pieces, text.toWellFormed()];
}

function scalar(text) {
  if (text === HIDDEN || !AMBIGUOUS.test(text) && Number.isNaN(Number(text))) return text;
  const escaped = control => `\\u${control.charCodeAt().toString(16).padStart(4, "0")}`;
  return JSON.stringify(text).replace(/[\x7f-\x9f\u2028\u2029]/g, escaped);
}

/** A link's address, shortened so that it still leads there from `base`. */
function linkFrom(base, href) {
  const url = URL.parse(href, base);
  if (!url) return href;
  const full = url.href, short = [];
  if (full.startsWith(base) && !href.startsWith("/")) short.push(full.slice(base.length));
  if (base.startsWith(`${url.origin}/`)) short.push(full.slice(url.origin.length));
  const leadsThere = form => form === href || URL.parse(form, base)?.href === full;
  return short.find(leadsThere) ?? shortened(full);
}

function shortened(url) {
  return url.startsWith("data:") ? url.replace(/,[^]*/, ",…") : url;
}
