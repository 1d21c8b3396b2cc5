// One session: its heading, a tab for each panel that its tools allow, and its activity.

import { activity } from "./activity.js";
import { button, choose, fill, h } from "./dom.js";
import { icon } from "./icons.js";
import { browserPanel } from "./panels/browser.js";
import { desktopPanel } from "./panels/desktop.js";
import { filesPanel } from "./panels/files.js";
import { framesPanel } from "./panels/frames.js";
import { terminalPanel } from "./panels/terminal.js";
import { toolsPanel } from "./panels/tools.js";
import { brand } from "./sign-in.js";

/** A panel is `{element, show?, hide?, close?}`. None changes the session just by existing. */
const TABS = [
  { name: "Terminal", symbol: "terminal", make: terminalPanel, needs: "bash:attach" },
  {
    name: "Browser",
    symbol: "browser",
    make: browserPanel,
    needs: "browser:watch",
    screen: "browser",
  },
  { name: "Desktop", symbol: "desktop", make: desktopPanel, needs: "vm:watch", screen: "vm" },
  { name: "Files", symbol: "folder", make: filesPanel, needs: "file:list" },
  { name: "Tools", symbol: "tools", make: toolsPanel, acts: true },
  { name: "Frames", symbol: "frames", make: framesPanel },
];
const STATES = { open: "Live", resuming: "Reconnecting", closed: "Ended" };

export class Workspace {
  #tabs;
  #current;
  #title;
  #own;
  #status = h("span.badge");
  #id = h("code.session-id");
  #banner = h("div.banner", { role: "status" });

  constructor(link, { title, own = false, share, retry }) {
    this.link = link;
    this.#title = title;
    this.#own = own;
    this.#tabs = TABS.filter(({ needs, acts }) =>
      needs ? link.tools.has(needs) : !(acts && link.readOnly),
    ).map((kind) => {
      const tab = { ...kind, panel: kind.make(link, { own }) };
      tab.button = h(
        "button.tab",
        { onclick: () => this.#select(tab) },
        icon(tab.symbol),
        tab.name,
      );
      tab.panel.element.hidden = true;
      tab.panel.element.setAttribute("aria-label", tab.name);
      return tab;
    });
    this.#current = this.#tabs.find(({ screen }) => link.isOpen(screen)) ?? this.#tabs[0];

    const feed = activity(link);
    const showFeed = (shown) => {
      feed.hidden = !shown;
      toggle.setAttribute("aria-pressed", shown);
    };
    const toggle = button("Activity", () => showFeed(feed.hidden), { symbol: "activity" });
    showFeed(!own);

    const header = h(
      "header",
      {},
      link.readOnly && brand(),
      h("h1", {}, title),
      this.#status,
      link.readOnly && h("span.badge", {}, "Read-only"),
      this.#id,
      share && button("Share view", () => share(link), { symbol: "eye" }),
      toggle,
    );
    const tabs = h(
      "nav.tabs",
      { "aria-label": "Panels" },
      this.#tabs.map((tab) => tab.button),
    );
    const stage = h(
      "div.stage",
      {},
      tabs,
      this.#tabs.map((tab) => tab.panel.element),
    );
    this.element = h("main.workspace", {}, header, this.#banner, h("div.split", {}, stage, feed));

    for (const type of ["state", "resources"]) link.on(type, () => this.#drawState(retry));
    this.#drawState(retry);
    link.watch();
  }

  show() {
    this.element.hidden = false;
    document.title = `${this.#title} · Towline`;
    this.#reveal();
  }

  hide() {
    this.element.hidden = true;
    this.#conceal();
  }

  close() {
    this.hide();
    for (const { panel } of this.#tabs) panel.close?.();
    this.element.remove();
    this.link.session.close();
  }

  #select(tab) {
    if (tab === this.#current) return;
    this.#conceal();
    this.#current = tab;
    this.#reveal();
  }

  #reveal() {
    const { button, panel } = this.#current;
    choose(
      this.#tabs.map((tab) => tab.button),
      button,
    );
    panel.element.hidden = false;
    panel.show?.();
  }

  #conceal() {
    this.#current.panel.element.hidden = true;
    this.#current.panel.hide?.();
  }

  #drawState(retry) {
    const { state, loss, info } = this.link;
    this.#status.textContent = loss?.dropped ? "Disconnected" : STATES[state];
    this.element.dataset.state = this.#status.dataset.state = state;
    this.#id.textContent = info.id;
    for (const { button, screen } of this.#tabs) {
      button.classList.toggle("lit", state !== "closed" && this.link.isOpen(screen));
    }
    this.#banner.hidden = state !== "closed";
    const label = this.#own ? "Start a new session" : loss?.dropped && "Reconnect";
    fill(this.#banner, loss?.message, retry && label && button(label, retry));
  }
}
