// Moving files and folders between the user's computer and a session's box.

import { TowlineError } from "../towline.js";
import { h } from "./dom.js";
import { size } from "./format.js";

/** What was dropped, as `[path, File]` pairs, parents first. A folder's File is null. */
export async function droppedFiles({ items }) {
  // All at once, as the items are gone when the event's handler has returned.
  const dropped = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  const found = [];
  for (const entry of dropped) {
    if (entry instanceof File) found.push([entry.name, entry]);
    else await collect(entry, found);
  }
  return found;
}

async function collect(entry, found) {
  const path = entry.fullPath.slice(1);
  if (entry.isFile) return found.push([path, await new Promise(entry.file.bind(entry))]);
  found.push([path, null]);
  const reader = entry.createReader();
  for (let batch; (batch = await new Promise(reader.readEntries.bind(reader))).length;) {
    for (const child of batch) await collect(child, found);
  }
}

/** Upload `[path, File]` pairs to a folder. It asks about each name that the folder has already. */
export async function upload(link, folder, files, showProgress) {
  const topOf = (path) => path.split("/")[0];
  const taken = await namesIn(link, folder); // afresh, as the agent may just have made one
  const declined = new Set();
  for (const [name, within] of Map.groupBy(files, ([path]) => topOf(path))) {
    const question = within[0][1] ? "Replace" : "Replace files of the same names in";
    if (taken.has(name) && !confirm(`${question} ${inFolder(folder, name)}?`)) declined.add(name);
  }
  for (const [name, file] of files.filter(([path]) => !declined.has(topOf(path)))) {
    const path = inFolder(folder, name);
    const onProgress = (bytes) => showProgress(`${name}: ${size(bytes)}`);
    if (file) await link.session.upload(path, file, { onProgress });
    else await link.call("file:upload", { path, data: "", type: "directory" });
  }
}

export async function downloadFile(link, path, showProgress) {
  const onProgress = (bytes) => showProgress(`${nameOf(path)}: ${size(bytes)}`);
  save(nameOf(path), await link.session.download(path, { onProgress }));
}

/** The box's own `tar` packs it, which keeps links, modes and every hidden file. */
export async function downloadFolder(link, path, showProgress) {
  const name = nameOf(path) || "root";
  showProgress(`Packing ${name}`);
  const packed = await link.session.exec([
    "tar",
    "-czf",
    "-",
    "-C",
    `${path}/..`,
    `./${nameOf(path)}`,
  ]);
  if (packed.truncated) throw new TowlineError(`${path} is too large. Copy it with towline cp.`);
  if (packed.exit_code) throw new TowlineError(new TextDecoder().decode(packed.stderr));
  save(`${name}.tar.gz`, packed.stdout);
}

export function inFolder(folder, name) {
  return `${folder.replace(/\/$/, "")}/${name}`;
}

function nameOf(path) {
  return path.split("/").at(-1);
}

function save(name, bytes) {
  // With its own type, a page of the agent's could be opened at the console's origin.
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function namesIn(link, path) {
  const names = new Set();
  for (let offset = 0; ;) {
    const { entries, truncated } = await link.call("file:list", { path, offset });
    for (const { name } of entries) names.add(name);
    if (!truncated || !entries.length) return names;
    offset += entries.length;
  }
}
