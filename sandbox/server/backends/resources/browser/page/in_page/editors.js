// Code editors. They draw their own text, and take keys through an input that may not be seen.
/* exported EDITOR_INPUTS, EDITOR_ROOTS, EDITOR_TRIM, editorShownBy, editorText, inputOfEditor */

/** The whole, what takes the keys, the class of what shows the text, a line, and what to ignore. */
const EDITORS = [
  {
    root: ".monaco-editor",
    input: ".native-edit-context, textarea.inputarea",
    surface: "view-lines",
    line: ".view-line",
    trim: ".monaco-editor :is(.margin, .minimap, .scrollbar, .ime-text-area, .view-overlays)",
  },
  {root: ".cm-editor", input: ".cm-content", surface: "cm-content", line: ".cm-line",
    trim: ".cm-gutters"},
  {root: ".CodeMirror", input: ".CodeMirror > div:not([class]) > textarea",
    surface: "CodeMirror-scroll", line: ".CodeMirror-code .CodeMirror-line",
    trim: ".CodeMirror-vscrollbar"},
  {root: ".ace_editor", input: ".ace_text-input", surface: "ace_scroller", line: ".ace_line",
    trim: ".ace_gutter"},
];
const EDITOR_ROOTS = EDITORS.map(({root}) => root).join();
const EDITOR_INPUTS = EDITORS.map(({input}) => input).join();
const EDITOR_TRIM = EDITORS.map(({trim}) => trim).join();

/** The kind of editor whose text this element shows, if any. */
function editorShownBy(element) {
  const {className} = element;
  if (!className || typeof className !== "string") return undefined;
  return EDITORS.find(({surface}) =>
    className.includes(surface) && element.classList.contains(surface));
}

/** The lines that it has drawn, which for a long text are those near the ones in view. */
function editorText(surface) {
  const top = line => line.getBoundingClientRect().top;
  const text = line => line.querySelector(".cm-placeholder") ? "" : line.textContent;
  return [...surface.querySelectorAll(editorShownBy(surface).line)]
    .sort((a, b) => top(a) - top(b))
    .map(line => text(line).replaceAll("\xa0", " ").replaceAll("\u200b", ""))
    .join("\n");
}

/** The input of the editor that this element is, is in or just wraps. Null for any other field. */
function inputOfEditor(element) {
  if (element.matches(EDITOR_INPUTS)) return element;
  if (element.matches("input, textarea, select")) return null;
  for (const {root, input} of EDITORS) {
    const inputs = (element.closest(root) ?? element).querySelectorAll(input);
    if (inputs.length === 1) return inputs[0];
  }
  return null;
}
