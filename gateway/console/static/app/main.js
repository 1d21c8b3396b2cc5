// Starts the console: signs in, then shows one session or all of them.

import { TowlineError } from "../towline.js";
import {
  credentialInLink,
  forgetCredential,
  keepCredential,
  keptCredential,
} from "./credential.js";
import { button, fill, h } from "./dom.js";
import { gatewayAnswers } from "./home.js";
import { Link } from "./link.js";
import { report } from "./notices.js";
import { overview } from "./overview.js";
import { signInForm } from "./sign-in.js";
import { Workspace } from "./workspace.js";

const root = document.getElementById("root");

async function enter(credential, { fromLink = false } = {}) {
  let link;
  try {
    link = await Link.open({ ...credential, label: "console" });
  } catch (error) {
    if (!error.status) return explainRefusal(fromLink);
    if (!keptCredential()) keepCredential(credential); // it was good, and the gateway is only full
    return fill(root, signInForm(enter, `${error.message} Reload to try again.`));
  }
  if (link.readOnly) {
    const workspace = new Workspace(link, { title: "Shared view" });
    fill(root, h("div.console.alone", {}, workspace.element));
    workspace.show();
    addEventListener("pagehide", () => workspace.close());
  } else {
    if (!link.info.forks_by_ticket) keepCredential(credential); // a ticket is spent by now
    fill(root, overview(link, credential));
  }
}

/** A page isn't told why its socket was refused, but it can see whether anyone is there. */
async function explainRefusal(fromLink) {
  if (!(await gatewayAnswers())) {
    return fill(root, signInForm(enter, "The gateway doesn't answer. Is it still running?"));
  }
  if (!fromLink) forgetCredential();
  const problem = fromLink
    ? "This link has been used, or has expired. Ask for a new link."
    : "The token is wrong, or no longer valid.";
  const back = keptCredential() && button("Back to your console", () => location.reload());
  fill(root, signInForm(enter, problem, back));
}

// Panels let a failed call reject, and it is reported here.
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof TowlineError) event.preventDefault();
  report(event.reason);
});
// A link pasted into this tab changes only the fragment, which loads nothing by itself.
addEventListener("hashchange", () => location.hash.includes("token=") && location.reload());
// Its sockets were closed when the browser put the page away.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const linked = credentialInLink();
const credential = linked ?? keptCredential();
if (credential) enter(credential, { fromLink: Boolean(linked) });
else fill(root, signInForm(enter));
