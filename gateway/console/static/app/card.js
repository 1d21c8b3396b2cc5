// One call as a card: what was asked, its output as it comes, and how it ended.

import { fromBase64 } from "../towline.js";
import { h } from "./dom.js";
import { clip, clock, date, duration, json } from "./format.js";
import { Output, picturesIn, resultText } from "./output.js";

const MAX_OUTPUT = 4000;
/** The parameter that says most about a call, in order of preference. */
const SUBJECTS = ["command", "code", "expression", "url", "query", "pattern", "path", "text"];

export class Card {
  #method;
  #started;
  #isBase64;
  #output;
  #dot = h("span.dot", { "data-state": "busy" });
  #verdict = h("span.verdict", {}, "running");
  #cancel;

  /** `who` marks a call that isn't the agent's. `cancel` is a button, shown while the call runs. */
  constructor({ method, params, started }, { who, cancel, onGrowth } = {}) {
    const subject = subjectOf(params);
    this.#method = method;
    this.#started = started;
    this.#isBase64 = params?.encoding === "base64";
    this.#cancel = cancel;
    this.#output = new Output(MAX_OUTPUT, onGrowth);
    this.element = h(
      "article.card",
      {},
      h(
        "header",
        {},
        this.#dot,
        h("strong", {}, method || "Not a request"),
        who && h("span.badge", {}, who),
        h("time", { title: date(started) }, clock(started)),
        this.#verdict,
        cancel,
      ),
      subject && h("pre.subject", {}, clip(subject, 600)),
      this.#output.element,
    );
  }

  add({ type, data }) {
    if (!this.#isBase64 || typeof data !== "string") return this.#output.add({ type, data });
    const text = new TextDecoder().decode(fromBase64(data));
    if (!text.includes("\0")) this.#output.add({ type, data: text });
  }

  tick(now) {
    this.#verdict.textContent = `running, ${duration(now - this.#started)}`;
  }

  finish({ result, error, seconds }) {
    const failure = error ? error.message : this.#method !== "bash:stop" && failureIn(result);
    const streamed = this.#output.streamed || this.#isBase64;
    const gist = gistOf(result, streamed);
    if (gist) this.#output.writeLine(clip(gist, MAX_OUTPUT - 100));
    this.#output.showPictures(picturesIn(result));
    if (failure) this.element.append(h("p.problem", {}, clip(failure, 600)));
    if (Object.keys(result ?? {}).length) this.element.append(details(result));
    this.conclude(failure ? "failed" : "done", duration(seconds));
  }

  conclude(state, verdict) {
    this.#dot.dataset.state = state;
    this.#verdict.textContent = verdict;
    this.#cancel?.remove();
  }
}

function details(result) {
  const text = resultText(result, MAX_OUTPUT); // now, so that a large result isn't kept
  const ontoggle = () =>
    element.childElementCount === 1 && element.append(h("pre.result", {}, text));
  const element = h("details", { ontoggle }, h("summary", {}, "Result"));
  return element;
}

function subjectOf(params) {
  const key = SUBJECTS.find((name) => typeof params?.[name] === "string");
  if (key) return params[key];
  return Object.entries(params ?? {})
    .filter(([, value]) => value !== null)
    .map(([name, value]) => `${name}=${JSON.stringify(value)}`)
    .join(" ");
}

/** What a person most wants of a result, leaving out the output that was streamed. */
function gistOf(result, streamed) {
  if (typeof result === "string") return result;
  const { stdout, stderr, value, title, content } = result ?? {};
  const shownValue = typeof value === "object" && value ? json(value, MAX_OUTPUT) : value;
  return [...(streamed ? [] : [stdout, stderr]), shownValue, title, content]
    .filter((part) => part != null && part !== "" && typeof part !== "object")
    .map((part) => String(part).trimEnd())
    .join("\n");
}

/** A command that fails and code that raises are results, not errors. */
function failureIn(result) {
  if (result?.timed_out === true) return "It ran out of time.";
  if (result?.error?.name) return `${result.error.name}: ${result.error.message}`;
  return result?.exit_code ? `Exit code ${result.exit_code}` : null;
}
