// Starts the console: signs in, then shows one session or all of them.

import { TowlineError } from "../towline.js";
import { findCredential, forgetCredential, keepCredential } from "./credential.js";
import { fill, h } from "./dom.js";
import { Link } from "./link.js";
import { report } from "./notices.js";
import { overview } from "./overview.js";
import { signInForm } from "./sign-in.js";
import { Workspace } from "./workspace.js";

const LINGER_SECONDS = 60;
const root = document.getElementById("root");

async function enter(credential) {
  let link;
  try {
    link = await Link.open({ ...credential, label: "console", linger: LINGER_SECONDS });
  } catch (error) {
    if (!error.status) return fill(root, signInForm(enter, await whyRefused()));
    keepCredential(credential); // it was good, and the gateway is only full
    return fill(root, signInForm(enter, `${error.message} Reload to try again.`));
  }
  if (link.readOnly) {
    forgetCredential();
    const workspace = new Workspace(link, { title: "Shared view" });
    fill(root, h("div.console.alone", {}, workspace.element));
    workspace.show();
  } else {
    keepCredential(credential);
    fill(root, overview(link, credential));
  }
}

/** A page isn't told why its socket was refused, but it can see whether anyone is there. */
async function whyRefused() {
  const health = await fetch("healthz").catch(() => null);
  if (!health?.ok) return "The gateway doesn't answer. Is it still running?";
  forgetCredential();
  return "The gateway refused. The token is wrong, or the link is used or expired.";
}

// Panels let a failed call reject, and it is reported here.
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof TowlineError) event.preventDefault();
  report(event.reason);
});
// A link pasted into this tab changes only the fragment, which loads nothing by itself.
addEventListener("hashchange", () => location.hash.includes("token=") && location.reload());

const credential = findCredential();
if (credential) enter(credential);
else fill(root, signInForm(enter));
