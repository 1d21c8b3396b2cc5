// Checked by tsc against the declarations that the gateway serves. It is never run.
import { connect, fromBase64, ConnectionFailed, OverLimit, Session, ToolError } from "./towline.js";

const session = await connect("ws://127.0.0.1:8765", { token: "t", linger: 60, WebSocket });
const { stdout } = await session.call<{ stdout: string }>("bash:run", { command: "ls" });
stdout.trim();

const stream = session.stream<{ size: number }>(
  "file:download",
  {},
  { signal: AbortSignal.abort() },
);
for await (const { type, data } of stream) if (type === "chunk") new Blob([fromBase64(data)]);
(await stream.result).size.toFixed();

await session.upload("a", new File([], "a"), { onProgress: (sent, total) => sent / total });
new Blob([await session.download("a")]);
const fork: Session = await session.fork(await session.checkpoint("name"), { label: "fork" });
await fork.restore("name");
(await session.closed)?.message.trim();

const failure: ToolError = new OverLimit();
failure.code.toFixed();
new ConnectionFailed().status?.toFixed();

// @ts-expect-error: times are numbers
await connect("/", { linger: "60" });
// @ts-expect-error: an object is not a file
await session.upload("a", { b: 1 });
// @ts-expect-error: the result has the type that was asked for
stdout.toFixed();
// @ts-expect-error: sessions come from connect()
new Session();
