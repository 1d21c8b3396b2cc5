// Makes an xterm.js terminal that works under the console's content security policy.

const FONT = '"JetBrains Mono", ui-monospace, monospace';
/** The largest terminal that a job may have. */
export const [MAX_COLS, MAX_ROWS] = [500, 200];
const BACKLOG = 512 * 1024;
/** It starts by cancelling whatever escape sequence was cut short. */
const SKIPPED = "\x18\r\n\x1b[0;90mSome output came too fast to show.\x1b[0m\r\n";
const THEME = {
  background: "#0b0e14",
  foreground: "#d9dee8",
  cursor: "#ff8a3d",
  selectionBackground: "#2c3a55",
  black: "#1c2230",
  red: "#ff7575",
  green: "#5fd49a",
  yellow: "#f0c362",
  blue: "#72aaff",
  magenta: "#cf9cff",
  cyan: "#5ed3e0",
  white: "#d9dee8",
  brightBlack: "#6f7a90",
  brightRed: "#ff9c9c",
  brightGreen: "#8ce8b9",
  brightYellow: "#ffdb8c",
  brightBlue: "#9cc4ff",
  brightMagenta: "#e1bfff",
  brightCyan: "#92e8f1",
  brightWhite: "#ffffff",
};

/** xterm.js is by far the largest file, so it is fetched when the first terminal is. */
export async function createTerminal(parent, options) {
  const [{ Terminal }, { FitAddon }] = await Promise.all([
    import("../vendor/xterm.mjs"),
    import("../vendor/addon-fit.mjs"),
    document.fonts.load(`13px ${FONT}`), // it measures the font once
  ]);
  const terminal = new Terminal({
    fontFamily: FONT,
    fontSize: 13,
    lineHeight: 1.15,
    scrollback: 10_000,
    theme: THEME,
    linkHandler: { activate() {} }, // output is text, even when it claims to be a link
    ...options,
  });
  const fitter = new FitAddon();
  terminal.loadAddon(fitter);
  terminal.open(parent);
  const proposeSize = () => {
    const { cols, rows } = (parent.clientWidth && fitter.proposeDimensions()) || {};
    return cols && { cols: Math.min(cols, MAX_COLS), rows: Math.min(rows, MAX_ROWS) };
  };
  return { terminal, proposeSize };
}

/** A page can't slow a job down. So when drawing falls behind, it skips to the newest output. */
export function skippingWriter(terminal) {
  let backlog = "";
  let skipped = false;
  let busy = false;

  function drain() {
    const text = skipped ? SKIPPED + backlog : backlog;
    [backlog, skipped, busy] = ["", false, text !== ""];
    if (busy) terminal.write(text, drain); // which, just after a key, calls back at once
  }

  return (text) => {
    backlog += text;
    if (backlog.length > 2 * BACKLOG) [backlog, skipped] = [backlog.slice(-BACKLOG), true];
    if (!busy) drain();
  };
}

// The policy forbids <style> elements and style attributes, and xterm.js writes both. So it gets
// elements that apply the same rules through the CSS object model, which is allowed. Its own
// `documentOverride` option would be neater, but its scrollbar ignores that.

class AdoptedStyle extends HTMLElement {
  #sheet = new CSSStyleSheet();

  set textContent(rules) {
    this.#sheet.replaceSync(rules);
  }

  connectedCallback() {
    document.adoptedStyleSheets.push(this.#sheet);
  }

  disconnectedCallback() {
    document.adoptedStyleSheets = document.adoptedStyleSheets.filter((s) => s !== this.#sheet);
  }
}
customElements.define("adopted-style", AdoptedStyle);

function setAttribute(name, value) {
  if (name === "style") this.style.cssText = value;
  else Element.prototype.setAttribute.call(this, name, value);
}

document.createElement = (tag, options) => {
  if (tag === "style") return new AdoptedStyle();
  const element = Document.prototype.createElement.call(document, tag, options);
  return tag === "span" ? Object.assign(element, { setAttribute }) : element;
};
