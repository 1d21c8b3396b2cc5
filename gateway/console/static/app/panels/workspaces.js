// The token's workspaces: opening one, or going to the session that holds it.

import { button, placeholder } from "../dom.js";
import { date, size } from "../format.js";
import { Link } from "../link.js";
import { storedList } from "../stored-list.js";

export function workspacesPanel(home, { connection, adopt, open }) {
  async function start(workspace) {
    const label = `workspace ${workspace}`;
    adopt(await Link.open({ ...connection, workspace, label }), label);
  }

  const list = storedList(home, {
    method: "workspace:list",
    field: "workspaces",
    empty: () =>
      placeholder("folder", "No workspaces", "A workspace keeps a box's files between sessions."),
    describe: ({ name, created, size: bytes, image, session }) => ({
      title: name,
      facts: [date(created), size(bytes), image, session && "in use"],
      actions: session
        ? [button("Show its session", () => open({ id: session, label: `workspace ${name}` }))]
        : [
            button("Open", () => start(name)),
            list.deleteButton(name, "workspace:delete", { name }),
          ],
    }),
  });
  return list;
}
