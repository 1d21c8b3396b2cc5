// A session's frames, in order, over as many sockets as it takes.

import { ConnectionLost, dropped } from "./errors.js";
import { abandon, createSocket, opening, sleep } from "./sockets.js";

const DROPPED = 1006;
const GOING_AWAY = 1001;
/** The reason that tells the gateway's own 1001 from that of a proxy which reloads. */
const STOPPING = "The gateway is stopping.";
/** Codes after which a session may still be there. Proxies send all but the first. */
const INTERRUPTED = [DROPPED, GOING_AWAY, 1011, 1012, 1013, 1014];
const PAST_RESUMING = [400, 401, 403, 409, 410, 421];

export class Line {
  #url;
  #options;
  #listener;
  #socket;
  #ready = false;
  #ended = new AbortController();
  #resumption;
  #received = 0;
  /** Frames not known to have arrived, by id. Ids count up from 1, so they count frames too. */
  #kept = new Map();
  #watchdog;

  constructor(url, options, listener) {
    this.#url = url;
    this.#options = options;
    this.#listener = listener;
  }

  async open() {
    const { token, linger, label, join, replica, maxFrame } = this.#options;
    const query = { linger, label, session: join, replica, max_frame: maxFrame };
    await this.#dial(token, Object.fromEntries(Object.entries(query).filter(([, v]) => v)));
    this.#ready = true;
  }

  allowResuming(info) {
    this.#resumption = info;
    this.#watchForSilence(this.#options.timeout ?? 15);
  }

  send(id, frame) {
    if (this.#resumption) this.#kept.set(id, frame);
    if (this.#ready) this.#socket.send(frame);
  }

  /** Stop or go on reading, where the platform can. The gateway then slows the producer. */
  throttle(paused) {
    if (paused) this.#socket.pause?.();
    else if (this.#socket.isPaused) this.#socket.resume();
  }

  close() {
    this.#end();
    const socket = this.#socket;
    if (socket.readyState !== socket.OPEN) return Promise.resolve();
    return new Promise((resolve) => {
      const timer = setTimeout(() => resolve(abandon(socket)), 2000);
      socket.onclose = () => resolve(clearTimeout(timer));
      this.throttle(false);
      socket.close(1000);
    });
  }

  #end(error) {
    if (this.#ended.signal.aborted) return;
    this.#ended.abort();
    this.#ready = false;
    this.#kept.clear();
    clearTimeout(this.#watchdog);
    if (error) this.#listener.lost(error);
  }

  #dial(secret, query) {
    const { WebSocket = globalThis.WebSocket, timeout = 15 } = this.#options;
    if (!WebSocket) {
      throw new TypeError("There is no global WebSocket. Pass the `ws` package's as `WebSocket`.");
    }
    const socket = (this.#socket = createSocket(WebSocket, this.#url, secret, query));
    socket.onmessage = ({ data }) => this.#receive(data);
    socket.onclose = ({ code, reason }) => this.#closed(code, reason);
    return opening(socket, timeout);
  }

  #receive(text) {
    const frame = JSON.parse(text);
    if (this.#ended.signal.aborted) return;
    if (frame.method === "session:resumed") {
      this.#forget(frame.params.received);
      for (const kept of this.#kept.values()) this.#socket.send(kept);
      this.#ready = true;
      this.#options.onState?.("open");
      return;
    }
    this.#received += 1;
    this.#forget(frame.id ?? frame.params?.id);
    this.#listener.frame(frame, text.length);
  }

  #forget(through) {
    for (const id of this.#kept.keys()) {
      if (!(id <= through)) break;
      this.#kept.delete(id);
    }
  }

  #closed(code, reason) {
    if (!INTERRUPTED.includes(code) || reason === STOPPING) {
      this.#end(new ConnectionLost(reason || `Closed with code ${code}.`));
    } else if (this.#resumption) this.#resume();
    else this.#end(dropped(reason || "The connection dropped."));
  }

  async #resume() {
    const { resume_key, replica, linger } = this.#resumption;
    const ended = this.#ended.signal;
    const deadline = Date.now() + linger * 1000;
    abandon(this.#socket);
    if (this.#ready) this.#options.onState?.("resuming");
    this.#ready = false;
    for (let wait = 20; ; wait = Math.min(wait * 2, 2000)) {
      try {
        await this.#dial(resume_key, { received: this.#received, replica });
        // If it was closed meanwhile, say so, or the session would linger.
        if (ended.aborted) this.#socket.close(1000);
        return;
      } catch (cause) {
        if (ended.aborted || PAST_RESUMING.includes(cause.status) || Date.now() > deadline) {
          const message = `The connection dropped and can't be resumed. ${cause.message}`;
          return this.#end(dropped(message, { cause }));
        }
        await sleep(wait * (0.5 + Math.random()), ended);
      }
    }
  }

  /** A network can die without a word, and scripts can't ping. So ask, and expect an answer. */
  #watchForSilence(seconds, asked = false) {
    const socket = this.#socket;
    const progress = () => `${this.#received} ${socket.bufferedAmount}`;
    const before = progress();
    this.#watchdog = setTimeout(() => {
      const waiting = socket === this.#socket && socket.readyState === socket.OPEN;
      const silent = waiting && !socket.isPaused && this.#listener.busy() && progress() === before;
      if (silent && asked) this.#resume();
      else if (silent) this.#listener.probe();
      // It may be one large frame on a slow network, which must get through in the end.
      this.#watchForSilence(silent && asked ? seconds * 2 : seconds, silent && !asked);
    }, seconds * 1000);
  }
}
