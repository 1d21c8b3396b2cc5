// The checkpoints of a session's owner: saving one, and forking from one.

import { button, fill, h, placeholder } from "../dom.js";
import { date, size } from "../format.js";
import { Link } from "../link.js";
import { storedList } from "../stored-list.js";

export function checkpointsPanel(link, { adopt, canSave }) {
  async function fork({ checkpoint, name }) {
    const label = `fork of ${name ?? checkpoint}`;
    adopt(await Link.open({ label }, (options) => link.session.fork(checkpoint, options)), label);
  }

  const name = h("input", { placeholder: "A name, to keep it", "aria-label": "Checkpoint name" });
  const note = h("p.note", { role: "status" });
  async function onsubmit(event) {
    event.preventDefault();
    const saving = link.call("session:checkpoint", { name: name.value || null });
    const { not_saved } = await link.keepOpenFor(saving);
    name.value = "";
    fill(note, not_saved.length && `A fork won't have: ${not_saved.join("; ")}.`);
    await list.show();
  }
  const save = h("button.button", {}, "Save a checkpoint");

  const list = storedList(link, {
    method: "checkpoint:list",
    field: "checkpoints",
    controls: canSave
      ? h("form.grow.actions", { onsubmit }, link.acting(name), link.acting(save))
      : null,
    empty: () =>
      placeholder("fork", "No checkpoints", "A checkpoint is a session saved at one instant."),
    describe: (saved) => ({
      title: saved.name ?? saved.checkpoint,
      facts: [date(saved.created), size(saved.size), saved.image, !saved.name && "temporary"],
      actions: [
        link.looking(button("Fork", () => fork(saved), { symbol: "fork" })),
        list.deleteButton(saved.name ?? "this checkpoint", "checkpoint:delete", {
          checkpoint: saved.checkpoint,
        }),
      ],
    }),
  });
  list.element.append(note);
  return list;
}
