// A row of tabs over their panels. A panel is `{element, show?, hide?}`.

import { choose, h } from "./dom.js";
import { icon } from "./icons.js";

export class Tabs {
  /** Each tab is `{name, symbol, panel}`, and is given its `button`. */
  constructor(tabs, first = tabs[0]) {
    this.all = tabs;
    this.current = first;
    for (const tab of tabs) {
      const onclick = () => this.#select(tab);
      tab.button = h("button.tab", { onclick }, icon(tab.symbol), tab.name);
      tab.panel.element.hidden = true;
      tab.panel.element.setAttribute("aria-label", tab.name);
    }
    const buttons = tabs.map((tab) => tab.button);
    const panels = tabs.map((tab) => tab.panel.element);
    this.element = h("div.stage", {}, h("nav.tabs", { "aria-label": "Panels" }, buttons), panels);
  }

  show() {
    const { button, panel } = this.current;
    choose(button.parentElement.children, button);
    panel.element.hidden = false;
    panel.show?.();
  }

  hide() {
    const { panel } = this.current;
    panel.element.hidden = true;
    panel.hide?.();
  }

  #select(tab) {
    if (tab === this.current) return;
    this.hide();
    this.current = tab;
    this.show();
  }
}
