// Runs before a document's own scripts, and notes what only their world can tell: which elements
// listen to the mouse, and which timers an input has set going.

(() => {
  const KEY = Symbol.for("towline:settle");
  const {Element, Event, Map, Promise, Proxy, WeakRef} = globalThis;
  const {queueMicrotask, requestAnimationFrame, setTimeout} = globalThis;
  const {addEventListener, dispatchEvent} = EventTarget.prototype;
  const {apply} = Reflect, {toString} = Function.prototype, now = performance.now.bind(performance);
  const listen = (type, listener) =>
    addEventListener.call(globalThis, type, listener, {capture: true, passive: true});

  /** A proxy keeps a built-in's name and length, and still prints as native code. */
  function wrap(owner, name, trap) {
    owner[name] = new Proxy(owner[name], {apply: trap});
  }

  // Listeners. The snapshot's script asks for the new ones, and is answered by an event on each.

  const MOUSE_EVENTS = new Set(["click", "contextmenu", "dblclick", "drop", "mousedown",
    "mouseenter", "mouseup", "pointerdown", "pointerup"]);
  const MAX_UNTOLD = 100_000;
  let untold = [];

  function noteListener(target, news) {
    if (!(target instanceof Element)) return;
    if (untold.length >= MAX_UNTOLD) untold = untold.slice(MAX_UNTOLD / 2);
    untold.push([new WeakRef(target), news]);
  }

  wrap(EventTarget.prototype, "addEventListener", (add, target, parameters) => {
    if (MOUSE_EVENTS.has(parameters[0])) noteListener(target, "towline:listens");
    return apply(add, target, parameters);
  });
  for (const {prototype} of [HTMLElement, SVGElement]) {
    for (const type of MOUSE_EVENTS) {
      const property = Object.getOwnPropertyDescriptor(prototype, `on${type}`);
      wrap(property, "set", (set, target, parameters) => {
        if (parameters[0]) noteListener(target, "towline:handles");
        return apply(set, target, parameters);
      });
      Object.defineProperty(prototype, `on${type}`, property);
    }
  }
  listen("towline:listeners", () => {
    untold = untold.filter(([reference, news]) => {
      const element = reference.deref();
      if (!element?.isConnected) return element;
      dispatchEvent.call(element, new Event(news, {composed: true}));
      return false;
    });
  });

  // Timers. One that is set soon after an input or the load is taken for its effect, unless it is
  // set by an older timer, as a clock's is. Each step of a chain uses up some of its allowance.

  const EFFECT_MS = 2000, MAX_DELAY_MS = 500, MAX_ANIMATION_MS = 1000, POLL_MS = 4;
  const MIN_CLOCK_MS = 20, SLOW_CLOCK_MS = 250, MAX_CLOCKS = 100;
  const ALLOWANCE = 30, TIMEOUT_COST = 10, FRAME_COST = 1;
  /** How many turns of promises after a callback still count as that callback's. */
  const PROMISE_TURNS = 8;
  const timeouts = new Map(), frameRequests = new Map(), clocks = new Set();
  let lastInput = now();
  /** What is left to the callback that is running. Null outside of one. */
  let inherited = null;
  /** When the last timer is due that is too long to wait for, but may be timed to an animation. */
  let slowTimerDue = 0;
  /** How far skipped animations have put the page ahead of the clock since the last input. */
  let skippedMs = 0;

  const isAfterInput = () => now() - lastInput < EFFECT_MS;
  for (const type of ["change", "input", "keydown", "load", "pointerdown", "pointermove",
    "pointerup", "wheel"]) {
    listen(type, () => {
      lastInput = now();
      inherited = null;
      skippedMs = 0;
    });
  }

  const LAST_SETS_TIMEOUT = /[;{}]\s*(?:\w+\s*=\s*)?setTimeout\(\s*(\w+),\s*(\d+)\s*\)[;\s]*\}$/;

  /**
   * Whether it is a setInterval by other means, as a caret's blink or a row of dots often is. A
   * debounce or a poll sets itself again only sometimes, and has a result to wait for.
   */
  function repeatsItself({name}, source, ms) {
    const [, callee, delay] = LAST_SETS_TIMEOUT.exec(source.slice(-200)) ?? [];
    return callee === name && +delay === ms && !source.includes("return");
  }

  /** A clock may be wound by a message or an answer. It is known by being set with no input too. */
  function mayBeEffect(callback, ms) {
    if (!(ms >= MIN_CLOCK_MS && ms <= MAX_DELAY_MS)) return isAfterInput();
    const source = apply(toString, callback, []), key = `${ms} ${source.slice(0, 200)}`;
    if (ms >= SLOW_CLOCK_MS && repeatsItself(callback, source, ms)) return false;
    if (isAfterInput()) return !clocks.has(key);
    if (clocks.size < MAX_CLOCKS) clocks.add(key);
    return false;
  }

  function disinherit(turns) {
    if (turns) queueMicrotask(() => disinherit(turns - 1));
    else inherited = null;
  }

  function follow(name, cancelName, pending, costOf) {
    wrap(globalThis, name, (schedule, self, [callback, ...rest]) => {
      if (typeof callback !== "function") return apply(schedule, self, [callback, ...rest]);
      const left = mayBeEffect(callback, rest[0]) ? (inherited ?? ALLOWANCE) - costOf(rest[0]) : -1;
      const id = apply(schedule, self, [function (...parameters) {
        pending.delete(id);
        if (!isAfterInput()) return apply(callback, this, parameters);
        inherited = left;
        try {
          return apply(callback, this, parameters);
        } finally {
          disinherit(PROMISE_TURNS);
        }
      }, ...rest]);
      if (left >= 0) pending.set(id, true);
      else if (rest[0] > MAX_DELAY_MS && rest[0] <= MAX_ANIMATION_MS && (inherited ?? 0) >= 0)
        slowTimerDue = Math.max(slowTimerDue, now() + +rest[0]);
      return id;
    });
    wrap(globalThis, cancelName, (cancel, self, parameters) => {
      pending.delete(parameters[0]);
      return apply(cancel, self, parameters);
    });
  }

  follow("setTimeout", "clearTimeout", timeouts, ms =>
    ms > MAX_DELAY_MS ? Infinity : ms >= MIN_CLOCK_MS ? TIMEOUT_COST : FRAME_COST);
  follow("setInterval", "clearInterval", timeouts, () => Infinity);
  follow("requestAnimationFrame", "cancelAnimationFrame", frameRequests, () => FRAME_COST);

  const ONLY_PAINT = /color|shadow|background|border|outline|fill|stroke|filter|decoration/;

  /** Whether it will soon end, and may show, hide or move something. A ripple or a tint won't. */
  function matters({effect, playState, transitionProperty}) {
    const target = effect?.target;
    return playState === "running" && target && !effect.pseudoElement
      && effect.getComputedTiming().endTime <= MAX_ANIMATION_MS
      && !ONLY_PAINT.test(transitionProperty ?? "") && !target.matches("label, legend")
      && (/\S/.test(target.textContent) || target.querySelector("a, button, img, input"));
  }

  const hasTimers = () =>
    isAfterInput() && (timeouts.size > 0 || frameRequests.size > 0 && !document.hidden);
  const animations = () => isAfterInput() ? document.getAnimations().filter(matters) : [];

  function isBusy() {
    if (hasTimers() || animations().length) return true;
    for (let index = 0; globalThis[index]; index++) {
      try {
        if (globalThis[index][KEY].isBusy()) return true;
      } catch { /* it is another origin's */ }
    }
    return false;
  }

  const MAX_FRAME_MS = 100;

  /**
   * Skips to the end of what style sheets animate, if that is within `ms`, and returns whether there
   * was any. Timers go first, as one may be about to listen for that end, or be timed to it.
   */
  function skipAnimations(ms) {
    if (hasTimers() || now() < slowTimerDue) return false;
    const timeLeft = ({currentTime, effect, playbackRate}) =>
      (playbackRate < 0 ? -currentTime : effect.getComputedTiming().endTime - currentTime)
        / playbackRate;
    const skipped = animations().filter(animation => animation.playbackRate
      && (animation.animationName || animation.transitionProperty) && timeLeft(animation) <= ms);
    skippedMs += skipped.reduce((most, animation) => Math.max(most, timeLeft(animation)), 0);
    for (const animation of skipped) animation.finish();
    return skipped.length > 0;
  }

  /**
   * Resolves when nothing is under way, or else after `ms`. What is skipped counts as time, so that
   * slides or a countdown get no further than they would have by waiting.
   */
  async function settle(ms) {
    for (const end = now() + ms; now() + skippedMs < end && isBusy();) {
      const hasSkipped = skipAnimations(end - now() - skippedMs);
      await new Promise(done => {
        // The page hears of an animation's end in the next frame, if it is given frames.
        if (hasSkipped) requestAnimationFrame(() => setTimeout(done));
        setTimeout(done, hasSkipped ? MAX_FRAME_MS : POLL_MS);
      });
    }
  }

  Object.defineProperty(globalThis, KEY, {value: {isBusy, settle}});
})();
