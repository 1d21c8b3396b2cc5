// One session: its heading, a tab for each panel that its tools allow, and its activity.

import { activity } from "./activity.js";
import { button, fill, h } from "./dom.js";
import { usage } from "./format.js";
import { icon } from "./icons.js";
import { browserPanel } from "./panels/browser.js";
import { checkpointsPanel } from "./panels/checkpoints.js";
import { desktopPanel } from "./panels/desktop.js";
import { filesPanel } from "./panels/files.js";
import { framesPanel } from "./panels/frames.js";
import { previewsPanel } from "./panels/previews.js";
import { terminalPanel } from "./panels/terminal.js";
import { toolsPanel } from "./panels/tools.js";
import { brand } from "./sign-in.js";
import { Tabs } from "./tabs.js";

/** No panel changes the session unless the user is in control. */
const TABS = [
  { name: "Terminal", symbol: "terminal", make: terminalPanel, needs: "bash:watch" },
  {
    name: "Browser",
    symbol: "browser",
    make: browserPanel,
    needs: "browser:watch",
    screen: "browser",
  },
  { name: "Desktop", symbol: "desktop", make: desktopPanel, needs: "vm:watch", screen: "vm" },
  { name: "Files", symbol: "folder", make: filesPanel, needs: "file:list" },
  { name: "Previews", symbol: "eye", make: previewsPanel, needs: "bash:run" },
  { name: "Checkpoints", symbol: "fork", make: checkpointsPanel, needs: "bash:run" },
  { name: "Tools", symbol: "tools", make: toolsPanel, acts: true },
  { name: "Frames", symbol: "frames", make: framesPanel },
];
const STATES = { open: "Live", resuming: "Reconnecting", closed: "Ended" };

export class Workspace {
  #tabs;
  #title;
  #retry;
  #status = h("span.badge");
  #id = h("code.session-id");
  #banner = h("div.banner", { role: "status" });
  #toggle = button("", () => this.link.takeOver(!this.link.inControl));

  /** `adopt(link, title)` shows a session that a panel has opened. */
  constructor(link, { title, share, retry, adopt }) {
    this.link = link;
    this.#title = title;
    this.#retry = retry;
    const tabs = TABS.filter(({ needs, acts }) =>
      needs ? link.tools.has(needs) : !(acts && link.readOnly),
    ).map((kind) => ({ ...kind, panel: kind.make(link, { adopt, canSave: true }) }));
    this.#tabs = new Tabs(
      tabs,
      tabs.find(({ screen }) => link.isOpen(screen)),
    );

    const feed = activity(link);
    const showFeed = (shown) => {
      feed.hidden = !shown;
      feedToggle.setAttribute("aria-pressed", shown);
    };
    const feedToggle = button("Activity", () => showFeed(feed.hidden), { symbol: "activity" });
    showFeed(!link.own);

    const end = () =>
      confirm(`End ${title}? Its programs stop, and files that are in no workspace are lost.`) &&
      link.call("session:end", { session: link.info.id });
    const used = h("span.usage");
    link.on("summary", () => fill(used, usage(link.summary.usage)));
    const header = h(
      "header",
      {},
      link.readOnly && brand(),
      h("h1", { title }, title),
      this.#status,
      link.readOnly && h("span.badge", {}, "Read-only"),
      h("div.facts", {}, this.#id, used),
      h(
        "div.actions",
        {},
        !link.own && !link.readOnly && link.looking(this.#toggle),
        !link.readOnly && link.acting(button("End", end, { symbol: "close" })),
        share && link.looking(button("Share view", share, { symbol: "eye" })),
        feedToggle,
      ),
    );
    const split = h("div.split", {}, this.#tabs.element, feed);
    this.element = h("main.workspace", {}, header, this.#banner, split);

    for (const type of ["state", "resources", "control"]) link.on(type, () => this.#drawState());
    this.#drawState();
    link.watch();
  }

  show() {
    this.element.hidden = false;
    document.title = `${this.#title} · Towline`;
    addEventListener("keydown", this.#leaveOnKey, true);
    this.#tabs.show();
  }

  hide() {
    this.element.hidden = true;
    removeEventListener("keydown", this.#leaveOnKey, true);
    this.link.takeOver(false);
    this.#tabs.hide();
  }

  close() {
    this.hide();
    this.element.remove();
    this.link.session.close();
  }

  /** Shift+Esc hands back, and takes the focus out of a terminal or a screen. */
  #leaveOnKey = (event) => {
    if (event.key !== "Escape" || !event.shiftKey) return;
    event.preventDefault();
    event.stopPropagation();
    this.link.takeOver(false);
    this.#tabs.current.button.focus();
  };

  #drawState() {
    const { state, loss, info, silent, own, inControl } = this.link;
    const closed = state === "closed";
    const doubtful = state === "open" && silent;
    fill(this.#status, loss?.dropped ? "Disconnected" : doubtful ? "No answer" : STATES[state]);
    this.element.dataset.state = this.#status.dataset.state = doubtful ? "resuming" : state;
    this.#id.textContent = info.id;
    for (const { button, screen } of this.#tabs.all) {
      button.classList.toggle("lit", !closed && this.link.isOpen(screen));
    }
    for (const control of this.element.querySelectorAll(".acts")) control.disabled = !inControl;
    for (const control of this.element.querySelectorAll(".looks")) control.disabled = closed;
    this.#toggle.classList.toggle("primary", !closed);
    fill(this.#toggle, icon("pointer"), inControl ? "Hand back" : "Take over");

    const takenOver = inControl && !own;
    this.#banner.hidden = !closed && !takenOver;
    fill(
      this.#banner,
      takenOver && "You have taken over. The agent isn't paused. Shift+Esc hands back.",
      loss?.message,
      loss?.dropped && this.#retry && button("Reconnect", this.#retry),
    );
  }
}
