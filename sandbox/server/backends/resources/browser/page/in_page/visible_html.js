// The page as it is shown: shadow roots and same-origin iframes in place, fields as their values,
// and nothing that is hidden or folded away.
/* global EDITOR_INPUTS, EDITOR_TRIM, editorShownBy, editorText */
/* exported visibleHtml */

/** Returns null if it is longer than `limit`. */
function visibleHtml(limit) {
  // In this document no image loads and no custom element runs.
  const inert = document.implementation.createHTMLDocument("");
  const make = (tag, textContent) => Object.assign(inert.createElement(tag), {textContent});

  function code(text) {
    const block = make("pre", "");
    block.append(make("code", text));
    return block;
  }

  /** What stands for a field or for preformatted text. Undefined for other elements. */
  function standIn(element, style) {
    if (editorShownBy(element)) return code(editorText(element));
    if (element.matches(`${EDITOR_INPUTS}, ${EDITOR_TRIM}`)) return "";
    switch (element.localName) {
      case "input":
        if (element.type === "checkbox" || element.type === "radio")
          return element.checked ? " ☑ " : " ☐ ";
        return element.type === "password" ? "" : ` ${element.value} `;
      case "select":
        return ` ${[...element.selectedOptions].map(({label}) => label).join(", ")} `;
      case "textarea":
        return element.value && code(element.value);
      case "meter":
      case "progress":
        return ` ${element.value} of ${element.max} `;
    }
    const keepsSpaces = /^(preserve|break-spaces)$/.test(style.whiteSpaceCollapse);
    const isCode = keepsSpaces && style.display !== "inline" && element.localName !== "pre"
      && !element.closest("pre") && /^[ \t]+\S/m.test(element.innerText);
    return isCode ? code(element.innerText) : undefined;
  }

  const pending = [[document.body ?? document.documentElement, inert.body, true]];
  for (const [source, copy, isVisible] of pending) {
    const assigned = source.assignedNodes?.() ?? [];
    const inside = source.shadowRoot ?? source.contentDocument?.body ?? source;
    const isFolded = source.localName === "details" && !source.open;
    for (const node of assigned.length ? assigned : inside.childNodes) {
      if (isFolded && node.localName !== "summary") continue;
      if (node.nodeType === Node.TEXT_NODE && isVisible) copy.append(node.data);
      if (node.nodeType !== Node.ELEMENT_NODE) continue;
      const style = getComputedStyle(node), shows = style.visibility === "visible";
      if (style.display === "none" || style.contentVisibility === "hidden") continue;
      if (!shows && node.contentDocument) continue;
      const replacement = shows ? standIn(node, style) : undefined;
      if (replacement !== undefined) {
        copy.append(replacement);
        continue;
      }
      // What is invisible may hold what is not, and a cell must keep its column.
      const isBare = node.contentDocument || !shows && !style.display.startsWith("table");
      const twin = isBare ? make(shows ? "div" : "span", "") : inert.importNode(node);
      pending.push([node, copy.appendChild(twin), shows]);
    }
  }
  const base = document.querySelector("base[href]")?.outerHTML ?? "";
  const html = base + inert.body.outerHTML;
  return html.length > limit ? null : html;
}
