// Towline's JavaScript client, for browsers and Node. Its types and reference are in towline.d.ts.
// It is one file with no imports, so that it can be served, saved or packaged as it is.

// ---- Opening a session, and matching its frames to the calls in flight.

const AT_CAPACITY = [429, 503];
const MAX_DEPTH = 500;
const MAX_UNREAD = 256 * 1024 * 1024;
/** The options that a fork takes from its parent, and what it leaves out of the parent's URL. */
const INHERITED = ["token", "linger", "maxFrame", "maxUnread", "retryFor", "timeout", "WebSocket", "secrets"];
const ORIGIN_PARAMETERS = ["session", "checkpoint", "workspace", "if_held"];
/** The options of the box that a URL can't carry. */
const OPENING_OPTIONS = ["env", "limits", "network", "mounts", "secrets"];

export async function connect(url, options = {}) {
  const { signal, retryFor = 30 } = options;
  const deadline = Date.now() + retryFor * 1000;
  for (;;) {
    if (signal?.aborted) throw cancelled(signal);
    try {
      return await Session.open(url, options);
    } catch (error) {
      if (!AT_CAPACITY.includes(error.status)) throw error;
      const wait = (error.retryAfter ?? 1) * (1000 + 500 * Math.random());
      if (Date.now() + wait > deadline) throw error;
      await sleep(wait, signal);
    }
  }
}

export class Session {
  info;
  closed;
  #line;
  #url;
  #options;
  #calls = new Map();
  #lastId = 0;
  #failure;
  #announceClosed;

  static async open(url, options) {
    const session = new Session(url, options);
    const { signal } = options;
    const opened = session.#line.open();
    let giveUp;
    try {
      await new Promise((resolve, reject) => {
        giveUp = () => reject(cancelled(signal));
        signal?.addEventListener("abort", giveUp);
        opened.then(resolve, reject);
      });
      const deadline = AbortSignal.timeout((options.timeout ?? 15) * 1000);
      const info = session.call("session:info", {}, { signal: deadline });
      session.info = await info.catch((cause) => {
        throw new ConnectionFailed("The gateway accepted, and then didn't answer.", { cause });
      });
      await session.#openBox(signal);
      if (signal?.aborted) throw cancelled(signal);
    } catch (error) {
      opened.then(() => session.close()).catch(() => {});
      throw error;
    } finally {
      signal?.removeEventListener("abort", giveUp);
    }
    if (session.info.resume_key) session.#line.allowResuming(session.info);
    return session;
  }

  constructor(url, options) {
    this.#url = url;
    this.#options = options;
    this.closed = new Promise((resolve) => (this.#announceClosed = resolve));
    this.#line = new Line(url, options, {
      frame: (frame, size) => this.#receive(frame, size),
      lost: (error) => this.#end(error, error),
      busy: () => this.#calls.size > 0,
      probe: () => this.#send("session:info", {}),
    });
  }

  call(method, params = {}, options = {}) {
    const { result } = this.#start(method, params, options);
    if (method !== "session:reset") return result;
    return result.then(async (info) => {
      // A ticket's session always keeps its network.
      await this.#openBox(options.signal, params?.keep_network || info.forks_by_ticket);
      return info;
    });
  }

  exec(command, options) {
    return exec(this, (...call) => this.#start(...call), command, options);
  }

  stream(method, params = {}, { signal } = {}) {
    const limit = this.#options.maxUnread ?? MAX_UNREAD;
    // Pausing holds up the whole socket, and the loop's body may be waiting for another call.
    const throttle = (behind) => this.#line.throttle(behind && this.#calls.size === 1);
    const start = (onEvent) => this.#start(method, params, { signal, onEvent });
    return new Stream(start, throttle, limit, method.endsWith(":watch"));
  }

  async checkpoint(name) {
    return (await this.call("session:checkpoint", { name })).checkpoint;
  }

  async restore(checkpoint) {
    await this.call("session:restore", { checkpoint });
  }

  async fork(checkpoint, options = {}) {
    checkpoint ??= await this.checkpoint();
    const url = new URL(this.#url, globalThis.location?.href);
    for (const name of ORIGIN_PARAMETERS) url.searchParams.delete(name);
    const inherited = Object.entries(this.#options).filter(([name]) => INHERITED.includes(name));
    const origin = this.info.forks_by_ticket
      ? { token: (await this.call("ticket:fork", { checkpoint })).ticket }
      : { checkpoint };
    const { replica } = this.info;
    return connect(url, { ...Object.fromEntries(inherited), replica, ...origin, ...options });
  }

  upload(path, data, options) {
    return upload(this, path, data, options);
  }

  download(path, options) {
    return download(this, path, options);
  }

  async close() {
    if (this.#failure) return;
    this.#end(new ConnectionLost("The session was closed."), null);
    await this.#line.close();
  }

  [Symbol.asyncDispose ?? Symbol.for("Symbol.asyncDispose")]() {
    return this.close();
  }

  async #openBox(signal, keepNetwork = false) {
    const wanted = (name) => this.#options[name] && !(keepNetwork && name === "network");
    const chosen = OPENING_OPTIONS.filter(wanted);
    const options = Object.fromEntries(chosen.map((name) => [name, this.#options[name]]));
    if (chosen.length) await this.call("session:open", { resource: "box", options }, { signal });
  }

  #start(method, params, { signal, onEvent }) {
    let id;
    const cancel = (error) => {
      const call = this.#calls.get(id);
      if (!call) return;
      call.settle(error);
      this.#send("call:cancel", { id });
    };
    const result = new Promise((resolve, reject) => {
      if (this.#failure) throw this.#failure;
      if (signal?.aborted) throw cancelled(signal);
      id = this.#send(method, params);
      const abort = () => cancel(cancelled(signal));
      const settle = (error, value) => {
        this.#calls.delete(id);
        this.#line.throttle(false);
        signal?.removeEventListener("abort", abort);
        if (error) reject(error);
        else resolve(value);
      };
      signal?.addEventListener("abort", abort);
      this.#calls.set(id, { settle, cancel, onEvent });
    });
    return { id, result, cancel };
  }

  #send(method, params) {
    const frame = { jsonrpc: "2.0", id: this.#lastId + 1, method, params };
    const text = JSON.stringify(frame);
    // The gateway can't find the id in such a frame, so its refusal would reach no one.
    if (text.length > 2 * MAX_DEPTH && isDeeperThan(params, MAX_DEPTH)) {
      throw new InvalidParams(`The parameters may be nested ${MAX_DEPTH} levels deep.`);
    }
    for (const [name, value] of Object.entries(params ?? {})) {
      if (typeof value === "number" && !Number.isFinite(value)) {
        throw new InvalidParams(`${name} is ${value}, which JSON can't carry.`);
      }
    }
    this.#lastId = frame.id;
    this.#line.throttle(false);
    this.#line.send(frame.id, text);
    this.#options.onFrame?.("sent", frame);
    return frame.id;
  }

  #receive(frame, size) {
    const call = this.#calls.get(frame.id ?? frame.params?.id);
    if (frame.method === "stream") {
      try {
        call?.onEvent?.({ type: frame.params.type, data: frame.params.data }, size);
      } catch (error) {
        call.cancel(error);
      }
    } else {
      call?.settle(frame.error && errorFrom(frame.error), frame.result);
    }
    this.#options.onFrame?.("received", frame);
  }

  #end(failure, outcome) {
    this.#failure = failure;
    for (const call of this.#calls.values()) call.settle(failure);
    this.#announceClosed(outcome);
    this.#options.onState?.("closed");
  }
}

function isDeeperThan(value, depth) {
  if (typeof value !== "object" || value === null) return false;
  return depth === 0 || Object.values(value).some((inner) => isDeeperThan(inner, depth - 1));
}

// ---- A call's events, kept until a loop takes them.

const PAUSE_AT = 4 * 1024 * 1024;
const EVENT_COST = 100;

class Stream {
  result;
  #cancel;
  #throttle;
  #arrived = [];
  #unread = 0;
  #finished = false;
  #wake;

  constructor(start, throttle, limit, live) {
    const { result, cancel } = start((event, size) => {
      if (live && event.type === "image" && this.#arrived.at(-1)?.event.type === "image") {
        this.#unread -= this.#arrived.pop().cost;
      }
      const cost = size + EVENT_COST;
      this.#arrived.push({ event, cost });
      this.#unread += cost;
      if (this.#unread > limit) {
        throw new OverLimit(`The loop fell ${limit} bytes behind its stream (maxUnread).`);
      }
      if (this.#unread > PAUSE_AT && this.#wake && !live) throttle(true);
      this.#wake?.();
    });
    const finish = () => {
      this.#finished = true;
      this.#wake?.();
    };
    result.then(finish, finish);
    this.result = result;
    this.#cancel = cancel;
    this.#throttle = throttle;
  }

  cancel() {
    this.#cancel(cancelled());
  }

  async *[Symbol.asyncIterator]() {
    this.#wake = () => {}; // from here on there is a loop to wait for
    try {
      while (this.#arrived.length || !this.#finished) {
        if (!this.#arrived.length) {
          this.#throttle(false);
          await new Promise((resolve) => (this.#wake = resolve));
        }
        for (const { event, cost } of this.#arrived.splice(0)) {
          this.#unread -= cost;
          yield event;
        }
      }
      await this.result;
    } finally {
      this.cancel();
    }
  }
}

// ---- Moving files to and from the box. Bytes travel as base64.

const UPLOAD_PIECE = 512 * 1024;
const UPLOAD_WINDOW = 4;

async function upload(session, path, data, { signal, onProgress } = {}) {
  const binary = data instanceof Blob || data instanceof ArrayBuffer || ArrayBuffer.isView(data);
  if (!binary && typeof data !== "string") {
    throw new TypeError("upload() takes a string, a Blob, an ArrayBuffer or a typed array.");
  }
  const source = data instanceof Blob ? data : snapshot(data);
  const size = source.size ?? source.length;
  // With `size`, the gateway replaces the file only when the last piece has come.
  const whole = { path, size, id: Math.random().toString(36).slice(2) };
  const underway = [];
  let written;
  const finishOldest = async () => {
    written = await underway.shift();
    onProgress?.(written.size, size);
  };
  try {
    for (let offset = 0; offset === 0 || offset < size; offset += UPLOAD_PIECE) {
      const data = toBase64(await readPiece(source, offset, path));
      const piece = session.call("file:upload", { ...whole, data, offset }, { signal });
      piece.catch(() => {}); // it is awaited in its turn
      if (underway.push(piece) === UPLOAD_WINDOW) await finishOldest();
    }
    while (underway.length) await finishOldest();
  } catch (error) {
    session.call("file:upload", { ...whole, data: "", cancel: true }).catch(() => {});
    throw error;
  }
  return written;
}

/** A copy, so that the caller may reuse its buffer while the upload runs. */
function snapshot(data) {
  if (typeof data === "string") return new TextEncoder().encode(data);
  if (data instanceof ArrayBuffer) return new Uint8Array(data.slice(0));
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
}

async function readPiece(source, offset, path) {
  if (!(source instanceof Blob)) return source.subarray(offset, offset + UPLOAD_PIECE);
  try {
    return new Uint8Array(await source.slice(offset, offset + UPLOAD_PIECE).arrayBuffer());
  } catch (cause) {
    // Browsers and Node both refuse to read a file that has changed since it was chosen.
    const message = `The file to upload has changed or can't be read, so ${path} was left as it was.`;
    throw new TowlineError(message, { cause });
  }
}

async function download(session, path, { signal, onProgress } = {}) {
  const pieces = [];
  let size = 0;
  const onEvent = ({ type, data }) => {
    if (type !== "chunk") return;
    pieces.push(fromBase64(data));
    size += pieces.at(-1).length;
    onProgress?.(size);
  };
  await session.call("file:download", { path }, { signal, onEvent });
  return concatenate(pieces);
}

function concatenate(pieces) {
  const bytes = new Uint8Array(pieces.reduce((size, piece) => size + piece.length, 0));
  pieces.reduce((offset, piece) => (bytes.set(piece, offset), offset + piece.length), 0);
  return bytes;
}

export function toBase64(bytes) {
  if (bytes.toBase64) return bytes.toBase64();
  if (globalThis.Buffer) {
    return Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength).toString("base64");
  }
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) {
    binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  }
  return btoa(binary);
}

export function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  if (globalThis.Buffer) return Buffer.from(text, "base64");
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}

// ---- Running one program, with exact bytes of any size both ways.

const MAX_OUTPUT = 256 * 1024 * 1024;

async function exec(session, start, command, options = {}) {
  const { cwd, env, user, timeout, maxOutput = MAX_OUTPUT, signal } = options;
  const stdin = snapshot(options.stdin ?? "");
  const output = { stdout: [], stderr: [] };
  const params = {
    argv: typeof command === "string" ? ["bash", "-c", command] : command,
    ...{ cwd, env, user, timeout, max_output: maxOutput, encoding: "base64", stream: true },
    stdin: toBase64(stdin.subarray(0, UPLOAD_PIECE)),
    more_stdin: stdin.length > UPLOAD_PIECE,
  };
  const onEvent = ({ type, data }) => output[type]?.push(fromBase64(data));
  const call = start("bash:exec", params, { signal, onEvent });
  if (params.more_stdin && call.id) feed(session, call.id, stdin).catch(call.cancel);
  const result = await call.result;
  return { ...result, stdout: concatenate(output.stdout), stderr: concatenate(output.stderr) };
}

/** Send all but the first piece of a program's input, until it stops reading. */
async function feed(session, call, stdin) {
  const underway = [];
  for (let offset = UPLOAD_PIECE; offset < stdin.length; offset += UPLOAD_PIECE) {
    const end = offset + UPLOAD_PIECE;
    const data = toBase64(stdin.subarray(offset, end));
    const piece = session.call("bash:feed", { call, data, eof: end >= stdin.length });
    piece.catch(() => {}); // it is awaited in its turn
    if (underway.push(piece) === UPLOAD_WINDOW && !(await underway.shift()).open) return;
  }
  await Promise.all(underway);
}

// ---- A session's frames, in order, over as many sockets as it takes.

const DROPPED = 1006;
const GOING_AWAY = 1001;
/** The reason that tells the gateway's own 1001 from that of a proxy which reloads. */
const STOPPING = "The gateway is stopping.";
/** Codes after which a session may still be there. Proxies send all but the first. */
const INTERRUPTED = [DROPPED, GOING_AWAY, 1011, 1012, 1013, 1014];
const PAST_RESUMING = [400, 401, 403, 409, 410, 421];

class Line {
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
    const { image, checkpoint, workspace, ifHeld, cwd, user } = this.#options;
    const query = { linger, label, session: join, replica, max_frame: maxFrame };
    Object.assign(query, { image, checkpoint, workspace, if_held: ifHeld, cwd, user });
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

// ---- Opening one socket, in a browser or with the `ws` package, and letting go of it.

/** The subprotocol for refusals that a page must see. The gateway closes it with 4000 + status. */
const BUSY = "towline.busy";

function createSocket(Implementation, url, secret, query) {
  const address = new URL(url, globalThis.location?.href);
  address.protocol = address.protocol.replace("http", "ws");
  address.hash = "";
  const parameters = new Map(address.searchParams);
  secret ??= parameters.get("token");
  parameters.delete("token");
  // Not URLSearchParams, which writes a space as `+`. The gateway keeps a `+` as it is.
  address.search = Object.entries({ ...Object.fromEntries(parameters), ...query })
    .filter(([, value]) => value != null)
    .map((pair) => pair.map(encodeURIComponent).join("="))
    .join("&");
  const protocols = ["towline"];
  if (!Implementation.prototype.on) protocols.push(BUSY); // `ws` can read the HTTP answer itself
  if (secret) protocols.push(asSubprotocol(secret));
  return new Implementation(address.href, protocols);
}

/** That keeps a secret out of proxies' logs, but only some characters may be in one. */
function asSubprotocol(secret) {
  const escaped = encodeURIComponent(secret).replaceAll("(", "%28").replaceAll(")", "%29");
  return escaped === secret ? `bearer.${secret}` : `bearer-escaped.${escaped}`;
}

/** Resolves when the socket opens. Only the `ws` package always tells why one didn't. */
function opening(socket, seconds) {
  let timer;
  return new Promise((resolve, reject) => {
    const fail = (message, details) => {
      reject(Object.assign(new ConnectionFailed(message), details));
      abandon(socket);
    };
    timer = setTimeout(fail, seconds * 1000, `The gateway didn't answer in ${seconds} s.`);
    socket.onopen = () => {
      socket.onerror = () => {}; // `close` follows, and says more
      if (socket.protocol !== BUSY) return resolve();
      socket.onclose = ({ code, reason }) =>
        fail(reason || "The gateway is full.", { status: code > 4000 ? code - 4000 : 503 });
    };
    socket.onerror = ({ error }) => {
      const why = error?.message || error?.code || "it is down, or refused the token or origin";
      fail(`Can't connect to the gateway: ${why}.`);
    };
    socket.on?.("unexpected-response", (_, response) => {
      const { statusCode: status, headers } = response;
      const retryAfter = Number(headers["retry-after"]) || undefined;
      let body = "";
      response.setEncoding("utf8").on("data", (text) => (body = (body + text).slice(0, 1000)));
      response.on("close", () => fail(`HTTP ${status}: ${body.trim()}`, { status, retryAfter }));
    });
  }).finally(() => clearTimeout(timer));
}

/** Let go of a socket without ending its session, as a normal close would. */
function abandon(socket) {
  socket.onopen = socket.onmessage = socket.onclose = socket.onerror = () => {};
  if (socket.terminate) socket.terminate();
  else socket.close(4000);
}

function sleep(milliseconds, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, milliseconds);
    signal?.addEventListener("abort", wake);
  });
}

// ---- What a call or a connection can fail with.

export class TowlineError extends Error {
  name = "TowlineError";
}
export class ConnectionFailed extends TowlineError {
  name = "ConnectionFailed";
  status;
  retryAfter;
}
export class ConnectionLost extends TowlineError {
  name = "ConnectionLost";
  dropped = false;
}
export class RpcError extends TowlineError {
  name = "RpcError";
  code;
}

const ERRORS = new Map();

function defineError(name, code, Base = RpcError) {
  const Defined = class extends Base {
    name = name;
    code = code;
  };
  ERRORS.set(code, Object.defineProperty(Defined, "name", { value: name }));
  return Defined;
}

export const InvalidRequest = defineError("InvalidRequest", -32600);
export const UnknownTool = defineError("UnknownTool", -32601);
export const InternalError = defineError("InternalError", -32603);
export const Cancelled = defineError("Cancelled", -32800);
export const ToolError = defineError("ToolError", -32001);
export const InvalidParams = defineError("InvalidParams", -32602, ToolError);
export const TimedOut = defineError("TimedOut", -32002, ToolError);
export const Unavailable = defineError("Unavailable", -32003, ToolError);
export const OverLimit = defineError("OverLimit", -32004, ToolError);
export const NotPermitted = defineError("NotPermitted", -32005, ToolError);

function errorFrom({ code, message }) {
  return Object.assign(new (ERRORS.get(code) ?? RpcError)(message), { code });
}

function dropped(message, options) {
  return Object.assign(new ConnectionLost(message, options), { dropped: true });
}

function cancelled(signal) {
  return new Cancelled("The call was cancelled.", { cause: signal?.reason });
}
