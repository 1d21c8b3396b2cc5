// The console's connection to one session: its tools, its open resources, its traffic, and whether
// the user has taken it over.

import { connect } from "../towline.js";

const GATEWAY = new URL("..", import.meta.url);
/** Enough that no picture of a screen is shrunk to fit. */
const MAX_FRAME = 16 * 1024 * 1024;
const LINGER_SECONDS = 60;

/**
 * Events: `traffic` (a frame of any tool call), `gap`, `resources`, `summary`, `control` and `state`.
 *
 * It never polls. A call counts as activity, and would keep an abandoned session from timing out.
 */
export class Link extends EventTarget {
  state = "open";
  /** The ConnectionLost that closed it. */
  loss;
  /** Whether the gateway has stopped answering, though the socket is open. */
  silent = false;
  /** What `session:list` last said of the session. */
  summary;
  #takenOver = false;
  #tasks = new Set();
  #clockOffset = 0;
  #watchedFrom = Infinity;

  /** `dial(options)` opens the socket. With `join` or a view's ticket, the session is an agent's. */
  static async open(options, dial = (all) => connect(GATEWAY, all)) {
    const link = new Link();
    link.session = await dial({
      ...options,
      linger: LINGER_SECONDS,
      maxFrame: MAX_FRAME,
      retryFor: 0, // someone is looking, and would rather be told
      onState: (state) => state !== "closed" && link.#become(state),
    });
    link.info = link.session.info;
    link.readOnly = link.info.read_only;
    link.own = !options.join && !link.readOnly;
    const { tools } = await link.call("tools:list");
    link.tools = new Map(tools.map((tool) => [tool.name, tool]));
    link.session.closed.then((error) => link.#become("closed", error));
    return link;
  }

  call(method, params, options) {
    return this.session.call(method, params, options);
  }

  on(type, listener) {
    this.addEventListener(type, (event) => listener(event.detail));
  }

  /** Whether the user may change the session. */
  get inControl() {
    return this.state !== "closed" && (this.own || this.#takenOver);
  }

  takeOver(taken) {
    this.#takenOver = taken;
    this.#emit("control");
  }

  /** Mark a control that changes the session. It is off unless the user is in control. */
  acting(control) {
    control.classList.add("acts");
    control.disabled = !this.inControl;
    return control;
  }

  /** Mark a control that only looks. It is off once the session has ended. */
  looking(control) {
    control.classList.add("looks");
    control.disabled = this.state === "closed";
    return control;
  }

  /** Await work that must finish even if the user turns to another session. */
  async keepOpenFor(task) {
    this.#tasks.add(task);
    try {
      return await task;
    } finally {
      this.#tasks.delete(task);
    }
  }

  get busy() {
    return this.#tasks.size > 0;
  }

  async idle() {
    while (this.busy) await Promise.allSettled(this.#tasks);
  }

  /** Seconds since 1970, by the gateway's clock. */
  now() {
    return Date.now() / 1000 + this.#clockOffset;
  }

  isOpen(resource) {
    return this.info.resources.includes(resource);
  }

  async refresh() {
    this.info = await this.call("session:info");
    this.#emit("resources");
  }

  /** Asking would be wrong here: one that is still closing counts as open, and would be reopened. */
  noteClosed(resource) {
    this.info.resources = this.info.resources.filter((name) => name !== resource);
    this.#emit("resources");
  }

  noteSummary(summary) {
    this.summary = summary;
    this.#emit("summary");
  }

  noteSilence(silent) {
    if (silent === this.silent) return;
    this.silent = silent;
    this.#emit("state");
  }

  /** Follow the session's calls, from the start of its history, for as long as the link lasts. */
  watch() {
    return this.call("session:watch", { after: 0 }, { onEvent: (event) => this.#relay(event) });
  }

  #relay({ type, data }) {
    if (type === "ready") {
      this.#clockOffset = data.now - Date.now() / 1000;
      this.#watchedFrom = data.cursor;
      return void this.refresh(); // for what has opened since connecting
    }
    if (type === "gap") return this.#emit("gap", data.missed);
    const { method, own, cursor } = data;
    const frame = data.frame ?? data.abridged;
    const past = cursor <= this.#watchedFrom;
    if (!(own && type === "event" && method.includes(":watch"))) {
      this.#emit("traffic", { ...data, frame, past, kind: type });
    }
    const [resource, action] = method.split(":");
    if (!past && action && frame.result !== undefined && !this.isOpen(resource)) {
      this.info.resources.push(resource); // so that a burst of calls asks only once
      this.refresh();
    }
  }

  #become(state, loss) {
    Object.assign(this, { state, loss });
    this.#emit("state");
    if (state === "closed") this.takeOver(false);
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
