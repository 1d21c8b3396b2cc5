// The dialog that hands out a read-only link to a session.

import { linkFor } from "./credential.js";
import { button, h } from "./dom.js";

const MINUTES = 15;

export async function shareView(home, sessionId) {
  const link = h("input", { readOnly: true, "aria-label": "Link" });
  const history = h("input", { type: "checkbox" });
  history.onchange = async () => {
    link.value = "";
    const params = { watch: sessionId, ttl: MINUTES * 60, history: history.checked };
    link.value = linkFor(await home.call("ticket:create", params));
  };
  await history.onchange();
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
    h("label.actions", {}, history, "Also show the calls made so far"),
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
