// What the token has stored: recorded sessions, checkpoints and workspaces.

import { h } from "./dom.js";
import { checkpointsPanel } from "./panels/checkpoints.js";
import { recordingsPanel } from "./panels/recordings.js";
import { workspacesPanel } from "./panels/workspaces.js";
import { Tabs } from "./tabs.js";

/** What stands for this page among the sessions' ids. */
export const STORED = "stored";

const TABS = [
  { name: "Recordings", symbol: "activity", make: recordingsPanel },
  { name: "Checkpoints", symbol: "fork", make: checkpointsPanel },
  { name: "Workspaces", symbol: "folder", make: workspacesPanel },
];

/** `options` are for the panels. */
export function storedPage(home, options) {
  const tabs = new Tabs(TABS.map((kind) => ({ ...kind, panel: kind.make(home, options) })));
  const element = h("main.workspace", {}, h("header", {}, h("h1", {}, "Stored")), tabs.element);
  return {
    element,
    show() {
      document.title = "Stored · Towline";
      tabs.show();
    },
    hide: () => tabs.hide(),
    close: () => element.remove(),
  };
}
