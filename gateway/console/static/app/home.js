// The page's own session, through which it lists the others. When that ends, another is opened.

import { ConnectionLost } from "../towline.js";
import { Link } from "./link.js";

const POLL_MS = 1000;
const SILENT_AFTER_MS = 4000;
const SILENT = "The gateway doesn't answer. What you see may be out of date.";
const REFUSED = "The gateway no longer takes your token or link. Sign out, and sign in again.";

export async function gatewayAnswers() {
  const signal = AbortSignal.timeout(SILENT_AFTER_MS);
  return fetch("healthz", { signal }).then(
    (response) => response.ok,
    () => false,
  );
}

/**
 * List the sessions for as long as the page is open.
 *
 * `onList` gets each `session:list`, `onTrouble` a sentence while there is none, and `onReopened`
 * the new link and why the last one was lost.
 */
export async function keepListing(home, credential, { onList, onTrouble, onReopened }) {
  for (;;) {
    if (home.state === "closed") {
      if (!home.loss) return; // the page is closing
      const { message } = home.loss;
      home = await reopen(credential, home.info.replica, (why) => onTrouble(`${message} ${why}`));
      onReopened(home, message);
    }
    if (!document.hidden) {
      const timer = setTimeout(onTrouble, SILENT_AFTER_MS, SILENT);
      try {
        onList(await home.call("session:list"));
      } catch (error) {
        if (error instanceof ConnectionLost) continue;
        onTrouble(error.message);
      } finally {
        clearTimeout(timer);
      }
    }
    await pause(POLL_MS);
  }
}

async function reopen({ token }, replica, explain) {
  explain("Connecting again…");
  // Each refusal counts as a wrong guess at the gateway, so they are spaced out.
  for (let refusals = 0; ; await pause(POLL_MS * 2 ** Math.min(refusals, 5))) {
    if (!(await gatewayAnswers())) continue;
    try {
      return await Link.open({ token, replica, label: "console" });
    } catch (error) {
      replica = undefined; // it may be the one that has gone
      if (error.status) explain(error.message);
      else if (++refusals > 1) explain(REFUSED);
    }
  }
}

function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
