// The session's jobs, and the one that is chosen as a terminal.

import { Cancelled } from "../../towline.js";
import { button, choose, fill, h, placeholder } from "../dom.js";
import { MAX_COLS, MAX_ROWS } from "../xterm.js";
import { JobView } from "./job-view.js";

export function terminalPanel(link) {
  /** The size that the agent gave each job's terminal. */
  const sizes = new Map();
  let jobs = [];
  let view;
  let chosen;
  let watching;
  let shown = false;
  let greeted = false;
  const chips = h("div.chips");
  const screen = h("div.terminals");
  const newShell = (primary) =>
    link.acting(button("New shell", start, { symbol: "plus", primary }));
  const empty = placeholder(
    "terminal",
    "No terminal yet",
    `${link.own ? "Open" : "Take over to open"} a shell in this session's box. It has the ` +
      "session's files, processes and network.",
    newShell(true),
  );
  const stop = button("Stop", () => link.call("bash:stop", { job: view.job }), { symbol: "stop" });
  const toolbar = h("div.toolbar", {}, chips, link.acting(stop), newShell(false));
  const element = h("section.panel", {}, toolbar, empty, screen);

  async function start() {
    ({ job: chosen } = await link.call("bash:start"));
    update(await link.call("bash:jobs"));
  }

  function update(listed) {
    ({ jobs } = listed);
    for (const { job, cols, rows } of jobs) if (!sizes.has(job)) sizes.set(job, { cols, rows });
    draw();
  }

  function draw() {
    const summary = jobs.find(({ job }) => job === chosen) ?? jobs.at(-1);
    if (shown && summary?.job !== view?.job && link.state !== "closed") {
      view?.close();
      view = summary && new JobView(link, summary, sizes.get(summary.job), screen);
      chosen ??= view?.job;
    }
    const buttons = jobs.map((each) =>
      link.looking(
        chip(each, link.state !== "closed", () => {
          chosen = each.job;
          draw();
        }),
      ),
    );
    choose(buttons, buttons[jobs.indexOf(summary)]);
    fill(chips, buttons);
    empty.hidden = Boolean(view);
    toolbar.hidden = screen.hidden = !view;
    stop.hidden = !summary?.running;
  }

  async function watch() {
    if (!shown || watching || !link.isOpen("bash") || link.state === "closed") return;
    const { signal } = (watching = new AbortController());
    try {
      await link.call("bash:watch", {}, { signal, onEvent: ({ data }) => update(data) });
    } catch (error) {
      if (signal.aborted) return;
      watching = undefined;
      if (!(error instanceof Cancelled)) throw error;
      link.noteClosed("bash");
    }
  }

  function closeView() {
    view?.close();
    view = undefined;
  }

  link.on("traffic", ({ kind, method, own, past, frame }) => {
    if (kind !== "request" || method !== "bash:resize" || own || past) return;
    const { job, cols, rows } = frame.params ?? {};
    if (!sizes.has(job) || !(cols > 0 && cols <= MAX_COLS && rows > 0 && rows <= MAX_ROWS)) return;
    Object.assign(sizes.get(job), { cols, rows });
    view?.resize();
  });
  link.on("resources", () => {
    if (link.isOpen("bash")) return void watch();
    // After a reset, or once the shell has been closed, the same numbers mean other jobs.
    sizes.clear();
    update({ jobs: [] });
  });
  link.on("control", () => view?.applyControl());
  link.on("state", draw);
  draw();
  return {
    element,
    show() {
      shown = true;
      draw();
      watch();
      if (link.own && !greeted) start();
      greeted = true;
    },
    hide() {
      shown = false;
      watching?.abort();
      watching = undefined;
      if (link.state !== "closed") closeView();
    },
  };
}

function chip({ job, command, running, exit_code }, live, onclick) {
  const state = running && live ? "done" : exit_code ? "failed" : "idle";
  const title = running ? `Job ${job}` : `Job ${job}, ended with exit code ${exit_code}`;
  const dot = h("span.dot", { "data-state": state });
  return h("button.chip", { onclick, title }, dot, h("code", {}, command || "bash"));
}
