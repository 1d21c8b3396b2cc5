// Values, spelled for people.

const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });

/** These two take seconds since 1970. */
export const clock = (seconds) => CLOCK.format(seconds * 1000);
export const date = (seconds) => DATE.format(seconds * 1000);

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(1, Math.round(seconds * 1000))} ms`;
  return seconds < 10 ? `${seconds.toFixed(1)} s` : age(seconds);
}

export function age(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return `${Math.floor(seconds / 3600)} h`;
}

export function size(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  const power = Math.min(Math.floor(Math.log10(bytes) / 3), 4);
  return `${(bytes / 1000 ** power).toFixed(1)} ${" kMGT"[power]}B`;
}

/** A session's `usage`, as `session:list` gives it. */
export function usage(used) {
  if (!used) return "";
  const megabytes = (count) => (count < 1024 ? `${Math.round(count)} MB` : size(count * 1e6));
  const parts = [megabytes(used.memory_mb), `${Math.round(used.cpu_percent ?? 0)}% CPU`];
  if (used.disk_mb !== null) parts.push(`${megabytes(used.disk_mb)} disk`);
  return parts.join(" · ");
}

export function clip(text, limit) {
  if (text.length <= limit) return text;
  return `${text.slice(0, limit)}… (${(text.length - limit).toLocaleString()} more characters)`;
}

/** Indented JSON, with strings cut at `limit` characters and the whole at ten times that. */
export function json(value, limit) {
  const shorten = (_, inner) => (typeof inner === "string" ? clip(inner, limit) : inner);
  return clip(JSON.stringify(value, shorten, 2) ?? "null", limit * 10);
}

export function withoutEscapes(text) {
  return text.replace(/\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)/g, "");
}
