// The whole console for a token: the list of sessions, beside the one that is chosen.

import { forgetCredential } from "./credential.js";
import { h, iconButton } from "./dom.js";
import { Link } from "./link.js";
import { SessionList } from "./session-list.js";
import { shareView } from "./share.js";
import { brand } from "./sign-in.js";
import { Workspace } from "./workspace.js";

const POLL_MS = 1000;
const OWN_TITLE = "Your session";

/** `home` is the page's own session. It lists the others, and each is joined on a new socket. */
export function overview(home, credential) {
  const share = (link) => shareView(home, link.info.id);
  const own = new Workspace(home, { title: OWN_TITLE, own: true, share, retry: reload });
  const list = new SessionList(OWN_TITLE, open);
  let current = own;
  let wanted;

  async function open(summary) {
    wanted = summary;
    if (summary.id === home.info.id) return switchTo(own);
    if (summary.id === current.link.info.id && current.link.state === "open") return;
    const link = await Link.open({ ...credential, join: summary.id, replica: home.info.replica });
    if (wanted !== summary) return link.session.close();
    const title = summary.label ?? "Unnamed session";
    switchTo(
      new Workspace(link, { title, share, retry: () => open({ ...summary, id: link.info.id }) }),
    );
  }

  function switchTo(workspace) {
    if (workspace === current) return;
    if (current === own) own.hide();
    else current.close();
    current = workspace;
    if (workspace !== own) element.append(workspace.element);
    workspace.show();
    list.mark(workspace.link.info.id);
  }

  async function poll() {
    while (home.state !== "closed") {
      if (!document.hidden) {
        const { sessions, total } = await home.call("session:list");
        for (const { link } of new Set([own, current])) await reconcile(link, sessions, total);
        list.update(sessions, total, home.info.id);
        list.mark(current.link.info.id);
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  const footer = h(
    "footer",
    {},
    h("span.host", {}, home.info.replica ?? location.host),
    iconButton("leave", "Sign out", signOut),
  );
  const sidebar = h("aside.sidebar", {}, brand(), list.element, footer);
  const element = h("div.console", {}, sidebar, own.element);
  own.show();
  poll();
  return element;
}

/** The watch doesn't show `session:open`, `session:close` or `session:reset`, but the list does. */
async function reconcile(link, sessions, total) {
  const summary = sessions.find(({ id }) => id === link.info.id);
  const stale = summary
    ? `${summary.resources}` !== `${link.info.resources}`
    : total === sessions.length;
  if (stale && link.state === "open") await link.refresh().catch(() => {});
}

function reload() {
  location.reload();
}

function signOut() {
  forgetCredential();
  reload();
}
