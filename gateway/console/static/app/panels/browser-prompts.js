// What a browser shows over its page, and no picture of the page holds: dialogs, the file chooser,
// and the popups of lists and date fields.

import { toBase64, TowlineError } from "../../towline.js";
import { button, fill, h } from "../dom.js";
import { size } from "../format.js";

/** As base64, they must fit one frame. Larger files can be uploaded to the box first. */
const MAX_SENT_BYTES = 10_000_000;

/** `send(input)` passes an answer to `browser:input`. */
export function browserPrompts(link, send) {
  const slots = { alert: slot(), dialog: slot(), chooser: slot(), picker: slot() };
  const answer = (label, input) => link.acting(button(label, () => send(input)));
  const submit = (label) => link.acting(h("button.button.primary", {}, label));

  function dialogPrompt({ kind, message, default_text }) {
    const text = h("input", { value: default_text, "aria-label": "Answer" });
    const accept = () => send({ type: "answer", accept: true, text: text.value });
    return promptForm(
      `The page asks: ${message}`,
      accept,
      kind === "prompt" && link.acting(text),
      answer("Cancel", { type: "answer", accept: false }),
      submit("OK"),
    );
  }

  function chooserPrompt({ multiple }) {
    const path = h("input", {
      required: true,
      placeholder: "A path in the box",
      ariaLabel: "Path",
    });
    const local = h("input", { type: "file", multiple, hidden: true });
    local.onchange = async () => send({ type: "choose", files: await encode([...local.files]) });
    return promptForm(
      "The page asks for a file.",
      () => send({ type: "choose", paths: [path.value] }),
      link.acting(button("From this computer", () => local.click())),
      local,
      link.acting(path),
      answer("Cancel", { type: "choose" }),
      submit("Choose"),
    );
  }

  function pickerPrompt({ type, value, options }) {
    const choices = options.map(({ label, disabled }, value) =>
      h("option", { value, disabled }, label),
    );
    const isList = type === "select-one";
    const field = isList
      ? h("select", { size: Math.max(2, Math.min(choices.length, 8)) }, choices)
      : h("input", { type });
    Object.assign(field, { value, ariaLabel: "Value" });
    field.onchange = () => send({ type: "pick", value: field.value });
    const done = () => slots.picker.show(null);
    const text = isList ? "Choose from the page's list." : "Set the page's field.";
    return promptForm(text, done, link.acting(field), submit("Done"));
  }

  link.on("control", () => slots.picker.show(null));
  const elements = Object.values(slots).map((each) => each.element);
  return {
    element: h("div.prompts", { role: "status" }, elements),
    showWindow({ dialog, file_chooser }) {
      slots.dialog.show(dialog, dialogPrompt);
      slots.chooser.show(file_chooser, chooserPrompt);
    },
    showAlert(message) {
      const ok = h("button.button", {}, "OK");
      const dismiss = () => slots.alert.show(null);
      slots.alert.show([message], () => promptForm(`The page says: ${message}`, dismiss, ok));
    },
    showPicker(picker) {
      // Drawing it again would take the focus from a date that is half typed.
      if (picker && slots.picker.element.contains(document.activeElement)) return;
      slots.picker.show(link.inControl ? picker : null, pickerPrompt);
    },
  };
}

/** A place for one prompt. It is drawn again only for new data, so that what is typed stays. */
function slot() {
  const element = h("div");
  let shown = "null";
  return {
    element,
    show(data, draw) {
      if (JSON.stringify(data) === shown) return;
      shown = JSON.stringify(data);
      fill(element, data && draw(data));
    },
  };
}

function promptForm(text, action, ...controls) {
  const onsubmit = (event) => {
    event.preventDefault();
    action();
  };
  return h("form.prompt", { onsubmit }, h("p", {}, text), h("div.actions", {}, controls));
}

async function encode(files) {
  if (files.reduce((total, file) => total + file.size, 0) > MAX_SENT_BYTES) {
    const limit = size(MAX_SENT_BYTES);
    throw new TowlineError(
      `For more than ${limit}, upload the file under Files and give its path.`,
    );
  }
  return Promise.all(
    files.map(async (file) => {
      const data = toBase64(new Uint8Array(await file.arrayBuffer()));
      return { name: file.name, mime: file.type, data };
    }),
  );
}
