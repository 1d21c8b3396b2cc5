// The session's jobs, each as a terminal. Someone else's job is only watched, until taken over.

import { button, choose, fill, h, placeholder } from "../dom.js";
import { createTerminal, skippingWriter } from "../xterm.js";

export function terminalPanel(link, { own }) {
  const views = new Map();
  let jobs = [];
  let current;
  let greeted = false;
  const chips = h("div.chips");
  const screens = h("div.terminals");
  const newShell = (primary) => button("New shell", start, { symbol: "plus", primary });
  const empty = placeholder(
    "terminal",
    "No terminal yet",
    "Open a shell in this session's box. It has the agent's files, processes and network.",
    newShell(true),
  );
  const takeOver = button("Take over", () => current.control().then(draw), { symbol: "pointer" });
  const stop = button("Stop", () => link.call("bash:stop", { job: current.job }), {
    symbol: "stop",
  });
  const toolbar = h("div.toolbar", {}, chips, takeOver, stop, newShell(false));
  const element = h("section.panel", {}, toolbar, empty, screens);

  async function start() {
    const { job } = await link.call("bash:start");
    await list();
    await open(
      jobs.find((each) => each.job === job),
      true,
    );
  }

  async function list() {
    ({ jobs } = await link.call("bash:jobs"));
    draw();
  }

  async function open(summary, mine = false) {
    if (!views.has(summary.job)) {
      const view = new JobView(link, summary, screens);
      views.set(summary.job, view);
      view.ended.then(list);
    }
    current = views.get(summary.job);
    draw();
    if (mine || current.controlled) await current.control();
    draw();
  }

  function draw() {
    const buttons = jobs.map((summary) => chip(summary, () => open(summary)));
    const index = jobs.findIndex(({ job }) => job === current?.job);
    choose(buttons, buttons[index]);
    fill(chips, buttons);
    for (const view of views.values()) view.element.hidden = view !== current;
    empty.hidden = Boolean(current);
    toolbar.hidden = screens.hidden = !current;
    stop.hidden = !jobs[index]?.running;
    takeOver.hidden = stop.hidden || current.controlled;
  }

  async function show() {
    if (own && !greeted) {
      greeted = true;
      return start();
    }
    if (!link.isOpen("bash")) return;
    await list();
    const chosen = jobs.find(({ job }) => job === current?.job) ?? jobs.at(-1);
    if (chosen) await open(chosen);
  }

  function close() {
    for (const view of views.values()) view.close();
    views.clear();
    [jobs, current] = [[], undefined];
    draw();
  }

  link.on("traffic", ({ kind, method, own }) => {
    const changed = kind === "response" && /^bash:(start|stop)$/.test(method);
    if (changed && !own && !element.hidden) link.refresh().then(show);
  });
  // After a reset, or once the shell has been closed, the same numbers mean other jobs.
  link.on("resources", () => link.isOpen("bash") || close());
  draw();
  return { element, show, close };
}

function chip({ job, command, running }, onclick) {
  const dot = h("span.dot", { "data-state": running ? "done" : "idle" });
  return h("button.chip", { onclick, title: `Job ${job}` }, dot, h("code", {}, command || "bash"));
}

class JobView {
  controlled = false;
  element = h("div.terminal-view");
  #link;
  #pty;
  #made;
  #stop = new AbortController();

  constructor(link, { job, pty }, parent) {
    this.#link = link;
    this.#pty = pty;
    this.job = job;
    parent.append(this.element);
    // Without input it also can't answer a program's queries, which would reach the job as keys.
    this.#made = createTerminal(this.element, { disableStdin: true, convertEol: !pty });
    this.ended = this.#follow();
  }

  async control() {
    const { terminal } = await this.#made;
    terminal.focus();
    if (this.controlled) return;
    this.controlled = true;
    terminal.options.disableStdin = false;
    terminal.options.cursorBlink = true;
    const send = (method, params) => this.#link.call(method, { job: this.job, ...params });
    // With no terminal at the far end, nothing there turns Enter into a newline.
    terminal.onData((data) =>
      send("bash:input", { data: this.#pty ? data : data.replaceAll("\r", "\n") }),
    );
    if (!this.#pty) return;
    const resize = ({ cols, rows }) =>
      terminal.options.disableStdin || send("bash:resize", { cols, rows });
    terminal.onResize(resize);
    resize(terminal);
  }

  async close() {
    this.#stop.abort();
    this.element.remove();
    (await this.#made).terminal.dispose();
  }

  async #follow() {
    const { terminal, fit } = await this.#made;
    fit();
    new ResizeObserver(fit).observe(this.element);
    const write = skippingWriter(terminal);
    const options = { signal: this.#stop.signal, onEvent: ({ data }) => write(data) };
    try {
      const { exit_code } = await this.#link.call("bash:attach", { job: this.job }, options);
      write(`\r\n\x1b[0;90mEnded with exit code ${exit_code}.\x1b[0m\x1b[?25l`);
    } finally {
      terminal.options.disableStdin = true;
    }
  }
}
