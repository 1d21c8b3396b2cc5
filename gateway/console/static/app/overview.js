// The whole console for a token: the list of sessions, beside the one that is chosen.

import { forgetCredential } from "./credential.js";
import { button, fill, h, iconButton } from "./dom.js";
import { keepListing } from "./home.js";
import { Link } from "./link.js";
import { report } from "./notices.js";
import { SessionList } from "./session-list.js";
import { shareView } from "./share.js";
import { brand } from "./sign-in.js";
import { STORED, storedPage } from "./stored.js";
import { Workspace } from "./workspace.js";

const OWN_TITLE = "Your session";

/** `home` is the page's own session. It lists the others, and each is joined on a new socket. */
export function overview(home, credential) {
  /** The one that is shown, those whose sessions the page owns, and those with work to finish. */
  const workspaces = new Set();
  const list = new SessionList(OWN_TITLE, open);
  const trouble = h("div.banner", { role: "alert", hidden: true });
  const main = h("div.main", {}, trouble);
  const host = h("span.host", {}, home.info.replica ?? location.host);
  let current;
  let wanted;

  function add(link, title) {
    const workspace = new Workspace(link, {
      title,
      share: () => shareView(home, link.info.id),
      retry: !link.own && (() => open({ id: link.info.id, label: title })),
      adopt,
    });
    workspace.hide();
    workspaces.add(workspace);
    main.append(workspace.element);
    return workspace;
  }

  /** Show a session that this page has opened: a fork, or a workspace's. It ends with the tab. */
  function adopt(link, title) {
    switchTo(add(link, title));
  }

  async function open({ id, label }) {
    wanted = id;
    showList(false);
    const { replica } = home.info;
    if (id === STORED) {
      const page = storedPage(home, { connection: { ...credential, replica }, adopt, open });
      main.append(page.element);
      return switchTo(page);
    }
    const kept = [...workspaces].find(({ link }) => link.info.id === id && link.state !== "closed");
    if (kept) return switchTo(kept);
    const link = await Link.open({ ...credential, join: id, replica });
    if (wanted !== id) return link.session.close();
    switchTo(add(link, label ?? "Unnamed session"));
  }

  function switchTo(page) {
    if (page === current) return;
    const previous = current;
    previous?.hide();
    current = page;
    page.show();
    list.mark(page.link?.info.id ?? STORED);
    if (previous) release(previous);
  }

  async function release(page) {
    const { link } = page;
    await link?.idle();
    if (page === current || (link?.own && link.state !== "closed")) return;
    workspaces.delete(page);
    page.close();
  }

  function setTrouble(sentence) {
    fill(trouble, sentence);
    trouble.hidden = !sentence;
    list.setStale(Boolean(sentence));
    for (const { link } of workspaces) link.noteSilence(Boolean(sentence));
  }

  function onList({ sessions, total }) {
    setTrouble(null);
    for (const { link } of workspaces) reconcile(link, sessions, total);
    list.update(sessions, total, home.info.id);
    list.mark(current.link?.info.id ?? STORED);
  }

  function onReopened(link, why) {
    const old = [...workspaces].find((workspace) => workspace.link === home);
    home = link;
    fill(host, home.info.replica ?? location.host);
    const workspace = add(home, OWN_TITLE);
    if (current === old) switchTo(workspace);
    else if (current.link === undefined) open({ id: STORED });
    if (old) release(old);
    report(new Error(`Your own session has ended, and you have a new one. ${why}`));
  }

  function showList(shown) {
    sidebar.classList.toggle("listing", shown);
    listToggle.setAttribute("aria-expanded", shown);
  }

  const listToggle = button("Sessions", () => showList(!sidebar.matches(".listing")));
  listToggle.classList.add("list-toggle");
  const footer = h("footer", {}, host, iconButton("leave", "Sign out", signOut));
  const sidebar = h("aside.sidebar", {}, brand(), listToggle, list.element, footer);

  addEventListener("beforeunload", (event) => {
    const holdsWork = ({ link }) => link.busy || (link.own && link !== home && link.inControl);
    if ([...workspaces].some(holdsWork)) event.preventDefault();
  });
  // Or they would linger, as after a drop.
  addEventListener("pagehide", () => workspaces.forEach((workspace) => workspace.close()));
  showList(false);
  switchTo(add(home, OWN_TITLE));
  keepListing(home, credential, { onList, onTrouble: setTrouble, onReopened });
  return h("div.console", {}, sidebar, main);
}

/** The watch doesn't show `session:open`, `session:close` or `session:reset`, but the list does. */
function reconcile(link, sessions, total) {
  const summary = sessions.find(({ id }) => id === link.info.id);
  if (summary) link.noteSummary(summary);
  const stale = summary
    ? `${summary.resources}` !== `${link.info.resources}`
    : total === sessions.length;
  if (stale && link.state === "open") link.refresh();
}

function signOut() {
  forgetCredential();
  location.reload();
}
