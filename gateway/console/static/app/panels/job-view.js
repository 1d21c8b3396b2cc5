// One job as a terminal. It has the agent's size, but fits the window while the user is in control.

import { fill, h } from "../dom.js";
import { report } from "../notices.js";
import { createTerminal, skippingWriter } from "../xterm.js";

const NO_TERMINAL = "This job has no terminal, so it shows no typing and takes no Ctrl+C.";

export class JobView {
  #link;
  #pty;
  #agentSize;
  /** The size that the job's terminal has now. */
  #size;
  #terminal;
  #proposeSize;
  #ended = false;
  /** Whether the user has typed or clicked here. Before that, Tab moves on as it does elsewhere. */
  #engaged = false;
  #stop = new AbortController();
  #screen = h("div.terminal-view");
  #hint = h("span.hint");
  #line = h("input", { placeholder: "A line for its input", "aria-label": "Input", hidden: true });
  #element;

  /** `agentSize` is `{cols, rows}`. Call `resize` after changing it. */
  constructor(link, { job, pty, running }, agentSize, parent) {
    this.job = job;
    this.#link = link;
    this.#pty = pty;
    this.#ended = !running;
    this.#agentSize = agentSize;
    this.#size = { ...agentSize };
    const onsubmit = (event) => {
      event.preventDefault();
      const data = `${this.#line.value}\n`;
      this.#line.value = "";
      this.#terminal.write(`\x1b[90m${data}\x1b[0m`);
      this.#send("bash:input", { data });
    };
    const footer = h("form.terminal-footer", { onsubmit }, this.#hint, this.#line);
    this.#element = h("div.job", {}, this.#screen, footer);
    parent.append(this.#element);
    this.#follow().catch(report);
  }

  applyControl() {
    if (!this.#terminal) return;
    const controlled = this.#controlled;
    this.#engaged = false;
    Object.assign(this.#terminal.options, {
      disableStdin: !(controlled && this.#pty),
      cursorBlink: controlled && this.#pty,
    });
    this.#line.hidden = !controlled || this.#pty;
    const leaving = this.#link.own ? "leaves the terminal" : "hands back";
    fill(this.#hint, controlled && (this.#pty ? `Shift+Esc ${leaving}.` : NO_TERMINAL));
    this.#fit();
    if (controlled) (this.#pty ? this.#terminal : this.#line).focus();
  }

  /** Follow a change that someone else has made to the job's size. */
  resize() {
    this.#size = { ...this.#agentSize };
    this.#fit();
  }

  close() {
    this.#stop.abort();
    if (!this.#link.own) this.#resizeJob(this.#agentSize);
    else Object.assign(this.#agentSize, this.#size); // there is no agent to give it back to
    this.#element.remove();
    this.#terminal?.dispose();
  }

  get #controlled() {
    return this.#link.inControl && !this.#ended;
  }

  #send(method, params) {
    return this.#link.call(method, { job: this.job, ...params });
  }

  #fit() {
    if (!this.#terminal || this.#stop.signal.aborted) return;
    const size = this.#controlled || !this.#pty ? this.#proposeSize() : this.#agentSize;
    if (!size || (this.#ended && this.#pty)) return;
    this.#terminal.resize(size.cols, size.rows);
    this.#resizeJob(size);
  }

  #resizeJob({ cols, rows }) {
    if (!this.#pty || this.#ended || (cols === this.#size.cols && rows === this.#size.rows)) return;
    this.#size = { cols, rows };
    // It fails if the job has just ended.
    this.#link.keepOpenFor(this.#send("bash:resize", this.#size).catch(() => {}));
  }

  #listen(terminal) {
    const movesOn = ({ key }) => key === "Tab" && !(this.#engaged && this.#controlled);
    terminal.attachCustomKeyEventHandler((event) => !movesOn(event));
    const engage = (event) => (this.#engaged ||= event.key !== "Tab" && event.key !== "Shift");
    for (const type of ["keydown", "mousedown", "paste", "beforeinput"]) {
      this.#screen.addEventListener(type, engage, true);
    }
    // Turning to another window and back changes nothing.
    this.#screen.addEventListener("focusout", () => (this.#engaged &&= !document.hasFocus()));
    // Until then, data is the terminal's answer to some old query, and would reach the job as keys.
    terminal.onData((data) => this.#engaged && this.#send("bash:input", { data }));
  }

  async #follow() {
    const { signal } = this.#stop;
    const options = { disableStdin: true, convertEol: !this.#pty, ...(this.#pty && this.#size) };
    const { terminal, proposeSize } = await createTerminal(this.#screen, options);
    if (signal.aborted) return terminal.dispose();
    [this.#terminal, this.#proposeSize] = [terminal, proposeSize];
    this.#listen(terminal);
    this.applyControl();
    new ResizeObserver(() => this.#fit()).observe(this.#screen);
    const write = skippingWriter(terminal);
    try {
      const call = { signal, onEvent: ({ data }) => write(data) };
      const { exit_code } = await this.#link.call("bash:attach", { job: this.job }, call);
      write(`\r\n\x1b[0;90mEnded with exit code ${exit_code}.\x1b[0m\x1b[?25l`);
    } finally {
      this.#ended = true;
      if (!signal.aborted) this.applyControl();
    }
  }
}
