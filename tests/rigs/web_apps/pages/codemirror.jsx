import { EditorView, basicSetup } from "codemirror";

const parent = document.getElementById("host");
const view = new EditorView({ doc: "if old:\n    pass", extensions: [basicSetup], parent });
window.editor = { getValue: () => view.state.doc.toString() };
