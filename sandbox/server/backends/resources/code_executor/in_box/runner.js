// Runs cells of JavaScript. service.py describes the descriptors.
//
// V8's own REPL mode, reached through an inspector session that opens no port, gives top-level
// await and lets a later cell declare a `const` again.
(() => {
  "use strict";
  // Taken now, as a cell may declare these names for something else.
  const { Buffer, clearTimeout, console, module, process, require, setImmediate } = globalThis;
  const fs = require("fs");
  const inspector = require("inspector");
  const Module = require("module");
  const net = require("net");
  const { Writable } = require("stream");
  const { fileURLToPath: toPath } = require("url");
  const util = require("util");
  const vm = require("vm");
  const { Worker } = require("worker_threads");

  const [SOURCE, REQUESTS, NOTES, DONE, INTERRUPTS] = [3, 4, 5, 6, 7];
  const LONGEST_TEXT = 200_000;
  const NOTE_LINE_BYTES = 48 * 1024;
  const IDLE = -1;
  const OWN_FRAME =
    /^\s+at .*(towline:runner|node:(inspector|internal|events|vm)|\[eval]|<anonymous>\)$)/;

  const session = new inspector.Session();
  const post = util.promisify(session.post).bind(session);

  /** The number of the running call, shared with the thread that interrupts it. */
  const running = new Int32Array(new SharedArrayBuffer(4)).fill(IDLE);
  /** The running cell: its name, and the timers that it has set. */
  let current = null;
  let count = 0;

  function note(kind, ...texts) {
    const half = LONGEST_TEXT / 2;
    const fields = texts.map((text) => {
      const omitted = Math.max(0, text.length - LONGEST_TEXT);
      const kept = omitted ? text.slice(0, half) + text.slice(-half) : text;
      return `${omitted} ${kept.replaceAll("\0", "\\x00")}`;
    });
    const content = Buffer.from(fields.join("\0"));
    let lines = "";
    for (let start = 0; start < content.length; start += NOTE_LINE_BYTES) {
      lines += content.toString("base64", start, start + NOTE_LINE_BYTES) + "\n";
    }
    fs.writeFileSync(NOTES, `\n@${kind}\n${lines}.\n`);
  }

  /** The name, message and traceback of whatever was thrown. */
  function describe(thrown) {
    if (!util.types.isNativeError(thrown) && !(thrown instanceof Error)) {
      return ["Error", util.inspect(thrown), `Uncaught ${util.inspect(thrown)}`];
    }
    const lines = util.inspect(thrown).split("\n");
    // The last frame's line also opens the braces around the error's own properties.
    const kept = lines.flatMap((l) => (!OWN_FRAME.test(l) ? [l] : l.endsWith(" {") ? ["{"] : []));
    return [String(thrown.name), String(thrown.message), kept.join("\n")];
  }

  /** End a cell, unless it has ended already. `explain` returns the note to send, if any. */
  function finish(cell, explain) {
    if (cell !== current) return;
    try {
      ownModules.noteNew();
      const words = explain();
      if (words) note(...words);
    } catch (error) {
      note("error", "Error", "The result could not be described.", String(error?.stack));
    }
    current = null;
    Atomics.store(running, 0, IDLE);
    fs.writeSync(DONE, ".");
  }

  const COMMENT = /\/\/.*\n|\/\*(?:[^*]|\*(?!\/))*\*\//g;
  const IMPORT = new RegExp(
    String.raw`\bimport(?:(?=\s*\()|(?<=(?:^|;)[ \t]*import)` +
      String.raw`((?:[\w$\s,*{}]|${COMMENT.source})+?\bfrom)?\s*("[^"\n]*"|'[^'\n]*')` +
      String.raw`(?:\s*with\s*(\{[^}]*\}))?)`,
    "gm",
  );

  /** Code given to the inspector can't use `import`, so each becomes a call to our `$mport`. */
  function rewriteImports(code) {
    const found = [...code.matchAll(IMPORT)];
    if (!found.length) return code;
    const rewritten = found.map(([, ...parts]) => importAsCall(...parts));
    const replace = (choose) => {
      let index = 0;
      return code.replace(IMPORT, (match) => choose(index++, match));
    };
    // V8 tells code from strings, comments and property names: only there is `enum` an error.
    const isText = found.map(() => false);
    const sift = (from, to) => {
      const probe = replace((i) => (from <= i && i < to ? "enum" : rewritten[i]));
      if (compiles(probe)) isText.fill(true, from, to);
      else if (to - from > 1) {
        sift(from, (from + to) >> 1);
        sift((from + to) >> 1, to);
      }
    };
    sift(0, found.length);
    return replace((i, match) => (isText[i] ? match : rewritten[i]));
  }

  function importAsCall(clause, specifier, attributes) {
    if (!specifier) return "$mport";
    const load = `await $mport(${specifier}${attributes ? `, {with: ${attributes}}` : ""})`;
    const [, first, all, named] = /^\s*([\w$]+)?[\s,]*(?:\*\s*as\s+([\w$]+)|\{([^}]*)\})?/.exec(
      clause?.replace(COMMENT, (comment) => comment.replace(/./g, " ")) ?? "",
    );
    const bindings = [first && `{default: ${first}}`, all, named && `{${named}}`]
      .filter(Boolean)
      .map((binding) => `${binding.replace(/\s+as\s+/g, ": ")} = ${load}`);
    return bindings.length ? `const ${bindings.join(", ")};` : `void ${load};`;
  }

  function compiles(code) {
    try {
      return Boolean(new vm.Script(`async () => {${code}\n}`));
    } catch {
      return false;
    }
  }

  /** Turn the inspector's description of a value into the value, in a list lest it be awaited. */
  async function fetchValue({ objectId, value, unserializableValue }, objectGroup) {
    if (!objectId && !unserializableValue) return [value];
    const { result } = await post("Runtime.evaluate", { expression: "$mport", objectGroup });
    await post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this.held = [value] }",
      arguments: [{ objectId, value, unserializableValue }],
    });
    const { held } = importModule;
    delete importModule.held;
    return held;
  }

  async function run(number, code) {
    const cell = (current = { name: `cell-${++count}`, timers: new Set() });
    Atomics.store(running, 0, number);
    try {
      ownModules.reportEdited();
      const { result, exceptionDetails: failure } = await post("Runtime.evaluate", {
        expression: `${rewriteImports(code)}\n//# sourceURL=${cell.name}`,
        objectGroup: cell.name,
        replMode: true,
        awaitPromise: true,
      });
      let [value] = await fetchValue(failure?.exception ?? result, cell.name);
      session.post("Runtime.releaseObjectGroup", { objectGroup: cell.name });
      if (failure) {
        if (value instanceof SyntaxError && !String(value.stack).includes(cell.name)) {
          const { lineNumber, columnNumber } = failure;
          value.stack += `\n    at ${cell.name}:${lineNumber + 1}:${columnNumber + 1}`;
        }
        throw value;
      }
      if (util.types.isPromise(value)) value = await value;
      finish(cell, () => value !== undefined && ["value", util.inspect(value, { depth: 4 })]);
    } catch (error) {
      if (error?.code === "ERR_INSPECTOR_COMMAND") abandon(number);
      finish(cell, () => ["error", ...describe(error)]);
    }
  }

  /** Stop waiting for a cell. Without its timers, a loop that sleeps goes no further. */
  function abandon(number) {
    if (Atomics.load(running, 0) !== number) return;
    current.timers.forEach((timer) => clearTimeout(timer.deref()));
    [process.stdout, process.stderr].forEach(renewWriter);
    const message = "The code was interrupted.";
    finish(current, () => ["error", "Interrupted", message, `Interrupted: ${message}`]);
  }

  /** A stream that was interrupted in the middle of a write would hold back all later ones. */
  function renewWriter(stream) {
    const writer = new Writable({
      write: (chunk, _, done) => done(fs.writeFileSync(stream.fd, chunk)),
    });
    stream.write = (...parameters) => writer.write(...parameters) || true;
  }

  function trackTimers(name) {
    globalThis[name] = new Proxy(globalThis[name], {
      apply(set, self, parameters) {
        const timer = Reflect.apply(set, self, parameters);
        if (current && String(new Error().stack).includes(`${current.name}:`)) {
          const { timers } = current;
          if (timers.size % 1000 === 999) timers.forEach((t) => t.deref() || timers.delete(t));
          timers.add(new WeakRef(timer));
        }
        return timer;
      },
    });
  }

  /** Runs in a thread of its own, as the main one may be in a loop that never yields. */
  function relayInterrupts() {
    const { parentPort, workerData } = require("worker_threads");
    const { fd, running } = workerData;
    new (require("net").Socket)({ fd, writable: false }).on("data", (numbers) => {
      const number = numbers.at(-1);
      parentPort.postMessage(number);
      setTimeout(() => {
        if (Atomics.load(running, 0) !== number) return;
        const main = new (require("inspector").Session)();
        main.connectToMainThread();
        main.post("Runtime.terminateExecution", () => {
          main.disconnect();
          parentPort.postMessage(number);
        });
      }, 100);
    });
  }

  /** Node remembers for good that a package was missing, so it must not look too early. */
  function requireInstalled(specifier) {
    const [name] = /^(@[\w.-]+\/)?\w[\w.-]*(?=\/|$)/.exec(specifier) ?? [];
    if (!name || Module.builtinModules.includes(name) || name === ownPackageName()) return;
    const places = [...module.paths, ...(Module.globalPaths ?? [])].map((path) => `${path}/${name}`);
    if (places.flatMap((p) => [p, `${p}.js`, `${p}.json`]).some(fs.existsSync)) return;
    const error = new Error(`Cannot find module '${name}'. Install it with npm, in the workspace.`);
    throw Object.assign(error, { code: "MODULE_NOT_FOUND" });
  }

  function ownPackageName() {
    try {
      return JSON.parse(fs.readFileSync(`${process.env.WORKSPACE}/package.json`, "utf8")).name;
    } catch {
      return undefined;
    }
  }

  /** Notices when a module of the workspace is edited, which loading it again doesn't. */
  const ownModules = {
    workspace: `${process.env.WORKSPACE}/`,
    stamps: new Map(),
    required: 0,
    stamp: (path) => (fs.existsSync(path) ? fs.statSync(path).mtimeMs : 0),
    note(path) {
      const isOwn = path.startsWith(this.workspace) && !path.includes("/node_modules/");
      if (isOwn && !this.stamps.has(path)) this.stamps.set(path, this.stamp(path));
    },
    noteNew() {
      const paths = Object.keys(require.cache);
      if (paths.length !== this.required) paths.forEach((path) => this.note(path));
      this.required = paths.length;
    },
    /** Node lists ES modules nowhere, but a debugger is told of every script as it attaches. */
    noteImported() {
      const hear = ({ params: { url } }) => url.startsWith("file:") && this.note(toPath(url));
      session.on("Debugger.scriptParsed", hear);
      session.post("Debugger.enable");
      session.post("Debugger.disable");
      session.off("Debugger.scriptParsed", hear);
    },
    reportEdited() {
      for (const [path, before] of this.stamps) {
        const now = this.stamp(path);
        if (now === before) continue;
        this.stamps.set(path, now);
        const advice = "To load it anew, use the reset tool.";
        fs.writeSync(2, `[${path} has changed since its import. ${advice}]\n`);
      }
    },
  };

  function serve() {
    let pieces = [];
    let size = 0;
    let needed = 5;
    new net.Socket({ fd: REQUESTS, writable: false }).on("data", (data) => {
      pieces.push(data);
      if ((size += data.length) < needed) return;
      const request = Buffer.concat(pieces);
      pieces = [request];
      if (size < (needed = 5 + request.readUInt32BE(1))) return;
      [pieces, size, needed] = [[], 0, 5];
      setImmediate(run, request[0], request.toString("utf8", 5));
    });
  }

  // Made by the script that `node -e` runs, which alone may import relative to the workspace.
  const importFromWorkspace = globalThis.$mport;
  const importModule = async (specifier, options) => {
    requireInstalled(specifier);
    try {
      return await importFromWorkspace(specifier, options);
    } finally {
      if (/^([.#/]|file:)/.test(specifier)) ownModules.noteImported();
    }
  };
  Object.defineProperty(globalThis, "$mport", { value: importModule, enumerable: false });
  globalThis.require = new Proxy(require, {
    apply(load, _, [specifier]) {
      requireInstalled(specifier);
      return load(specifier);
    },
  });
  module.paths.push(`${process.env.NPM_CONFIG_PREFIX}/lib/node_modules`);
  process.execArgv = []; // or `fork` and `Worker` would run our loader again
  // Each write then waits for room, so a cell's output is complete when it ends.
  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking?.(true);
  process.on("uncaughtException", (error) => console.error(`Uncaught ${describe(error)[2]}`));
  ["setTimeout", "setInterval"].forEach(trackTimers);
  fs.closeSync(SOURCE);
  session.connect();
  new Worker(`(${relayInterrupts})()`, {
    eval: true,
    execArgv: [],
    workerData: { fd: INTERRUPTS, running },
  }).on("message", abandon);
  serve();
})();
