/** Towline's JavaScript client. Times are in seconds. */

/** Open a session. `url` may be ws:, wss:, http: or https:, and in a page it may be relative. */
export function connect(url: string | URL, options?: ConnectOptions): Promise<Session>;

export interface ConnectOptions {
  /** A token or a ticket. By default, the URL's `?token=`. */
  token?: string;
  /** How long the session outlives a dropped connection. Meanwhile the client resumes it. */
  linger?: number;
  /** A name for the session in `session:list` and the console. */
  label?: string;
  /** The id of a live session to join, in place of opening one. */
  join?: string;
  /** The image that the box starts from. */
  image?: string;
  /** Where programs and relative paths start. */
  cwd?: string;
  /** Whom they run as: a name or a number, with an optional `:group`. */
  user?: string;
  /** Variables for them. */
  env?: Record<string, string>;
  /** Lower limits than the operator's. */
  limits?: { memory_mb?: number; disk_mb?: number; processes?: number; cpu_weight?: number };
  /** A narrower policy than the operator's. */
  network?: { mode?: "none" | "public" | "allowlist"; allow?: string[] };
  /** Which of the operator's named mounts the box gets. */
  mounts?: string[];
  /** By name, a value that the box never sees, and the hosts that its requests take it to. */
  secrets?: Record<string, { value: string; hosts: string[] }>;
  /** The id or name of a checkpoint, to open a fork of it. */
  checkpoint?: string;
  /** The name under which the session's files are kept, for later sessions. */
  workspace?: string;
  /** What to do if another session holds that workspace. `refuse` by default. */
  ifHeld?: "refuse" | "join" | "take_over";
  /** The replica that `ticket:create` or `session:info` named. */
  replica?: string | null;
  /** The largest frame that the gateway may send, in bytes. 1 MiB by default. */
  maxFrame?: number;
  /** How many bytes a loop may fall behind its stream before it fails. 256 MiB by default. */
  maxUnread?: number;
  /** How long to keep trying a gateway that answers 503 or 429. 30 by default. */
  retryFor?: number;
  /** How long the gateway may take to answer a handshake or a probe. 15 by default. */
  timeout?: number;
  /** Gives up connecting. It has no effect on an open session. */
  signal?: AbortSignal;
  /** The implementation to use, such as the `ws` package's. By default, the global one. */
  WebSocket?: new (url: string, protocols: string[]) => object;
  /** Told when the connection drops, comes back and ends. */
  onState?(state: "resuming" | "open" | "closed"): void;
  /** Shown every JSON-RPC frame, once. */
  onFrame?(direction: "sent" | "received", frame: Record<string, any>): void;
}

export interface SessionInfo {
  id: string;
  resources: string[];
  box: boolean;
  /** Whether the box has gone, so that only `session:reset` helps. */
  box_lost: boolean;
  image_id: string | null;
  max_frame: number;
  replica: string | null;
  /** The seconds granted, which the operator may have capped. */
  linger: number;
  resume_key: string | null;
  read_only: boolean;
  /** Whether a fork needs `ticket:fork`, as this socket came with a ticket or joined. */
  forks_by_ticket: boolean;
}

export interface StreamEvent {
  /** `stdout`, `stderr`, `image`, `progress`, `chunk`, or whatever a plugin emits. */
  type: string;
  data: any;
}

export interface Abortable {
  /** Cancels the call on the gateway, and rejects it with `Cancelled`. */
  signal?: AbortSignal;
}

/** A running call's events. Leaving the loop cancels the call, and a failure ends it by throwing. */
export interface Stream<Result = any> extends AsyncIterable<StreamEvent> {
  readonly result: Promise<Result>;
  cancel(): void;
}

export interface ExecOptions extends Abortable {
  /** Absolute, or from the session's. */
  cwd?: string;
  /** Variables to add to the box's. */
  env?: Record<string, string>;
  user?: string;
  stdin?: string | ArrayBuffer | ArrayBufferView;
  /** How long until it is killed, with all that it started. By default there is no limit. */
  timeout?: number;
  /** How many bytes to keep, of stdout and of stderr each. 256 MiB by default. */
  maxOutput?: number;
}

/** A program that has run to its end. */
export interface Completed {
  stdout: Uint8Array<ArrayBuffer>;
  stderr: Uint8Array<ArrayBuffer>;
  /** 128 + N after signal N, 124 after a timeout, and 126 or 127 if it could not be started. */
  exit_code: number;
  timed_out: boolean;
  /** Whether it printed more than `maxOutput`. */
  truncated: boolean;
  /** The limit of the box that was met, if one was. */
  limit: "memory" | "processes" | "disk" | null;
}

declare global {
  interface SymbolConstructor {
    readonly asyncDispose: unique symbol;
  }
}

export class Session {
  private constructor();
  /** What `session:info` returned on connecting. */
  readonly info: SessionInfo;
  /** Resolves when the session is over: to null after `close()`, and otherwise to the reason. */
  readonly closed: Promise<ConnectionLost | null>;

  /** Call a tool. If `onEvent` throws, the call is cancelled and rejects with that error. */
  call<Result = any>(
    method: string,
    params?: object,
    options?: Abortable & { onEvent?(event: StreamEvent): void },
  ): Promise<Result>;

  /** Call a tool, and iterate over its events. */
  stream<Result = any>(method: string, params?: object, options?: Abortable): Stream<Result>;

  /** Run a program, apart from the session's shells. A string is run by `bash -c`. */
  exec(command: string[] | string, options?: ExecOptions): Promise<Completed>;

  /** Save the session, and return the checkpoint's id. With a name, it stays until deleted. */
  checkpoint(name?: string): Promise<string>;

  /** Go back to a checkpoint, by its id or name. */
  restore(checkpoint: string): Promise<void>;

  /** Open a new session from a checkpoint, by default one made now, with this one's limits and secrets. */
  fork(checkpoint?: string, options?: ConnectOptions): Promise<Session>;

  /** Write a file in the box, in pieces: all of it or nothing. A string is saved as UTF-8. */
  upload(
    path: string,
    data: string | Blob | ArrayBuffer | ArrayBufferView,
    options?: Abortable & { onProgress?(sent: number, total: number): void },
  ): Promise<{ path: string; size: number }>;

  /** Read a whole file of the box into memory. It rejects if the file changes meanwhile. */
  download(
    path: string,
    options?: Abortable & { onProgress?(received: number): void },
  ): Promise<Uint8Array<ArrayBuffer>>;

  /** End the session, or leave a joined one. Running calls reject with `ConnectionLost`. */
  close(): Promise<void>;
  [Symbol.asyncDispose](): Promise<void>;
}

/** Bytes travel as base64. */
export function toBase64(bytes: Uint8Array): string;
export function fromBase64(text: string): Uint8Array<ArrayBuffer>;

export class TowlineError extends Error {}
/** No session was opened. Only the `ws` package reveals the HTTP status. */
export class ConnectionFailed extends TowlineError {
  status?: number;
  retryAfter?: number;
}
/** The socket has gone for good. */
export class ConnectionLost extends TowlineError {
  /** Whether the network failed, rather than either side closing. */
  dropped: boolean;
}
/** A call failed, and the session goes on. */
export class RpcError extends TowlineError {
  code: number;
}
export class InvalidRequest extends RpcError {}
export class UnknownTool extends RpcError {}
export class InternalError extends RpcError {}
export class Cancelled extends RpcError {}
export class ToolError extends RpcError {}
export class InvalidParams extends ToolError {}
export class TimedOut extends ToolError {}
export class Unavailable extends ToolError {}
export class OverLimit extends ToolError {}
export class NotPermitted extends ToolError {}
