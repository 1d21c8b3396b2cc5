// The dialog that hands out a read-only link to a session.

import { linkFor } from "./credential.js";
import { button, h } from "./dom.js";

const MINUTES = 15;

export async function shareView(home, sessionId) {
  const ticket = await home.call("ticket:create", { watch: sessionId, ttl: MINUTES * 60 });
  const link = h("input", { readOnly: true, value: linkFor(ticket), "aria-label": "Link" });
  link.onfocus = () => link.select();
  const copy = async ({ currentTarget }) => {
    await navigator.clipboard.writeText(link.value);
    currentTarget.textContent = "Copied";
  };
  const dialog = h(
    "dialog",
    { onclose: () => dialog.remove() },
    h("h3", {}, "Share a read-only view"),
    h(
      "p",
      {},
      "Whoever opens this link sees the session's calls, output and screens, and can change " +
        `nothing. It works once, within ${MINUTES} minutes.`,
    ),
    link,
    h(
      "div.actions",
      {},
      button("Close", () => dialog.close()),
      navigator.clipboard && button("Copy link", copy, { primary: true }),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
}
