// The box's files: browsing, looking at one, uploading and downloading.

import { button, choose, fill, h, iconButton, placeholder } from "../dom.js";
import { size } from "../format.js";
import { icon } from "../icons.js";
import { isPicture, picture } from "../output.js";

export function filesPanel(link) {
  let folder = ".";
  let entries = [];
  let latest = 0;
  const crumbs = h("nav.crumbs", { "aria-label": "Path" });
  const status = h("span.hint");
  const list = h("div.entries.scrolls");
  const preview = h("div.preview");
  const pathOf = (name) => `${folder.replace(/\/$/, "")}/${name}`;

  async function browse(path, offset = 0) {
    const listing = await link.call("file:list", { path, offset });
    if (listing.path !== folder) clearPreview();
    folder = listing.path;
    entries = [...entries.slice(0, offset), ...listing.entries];
    const foldersFirst = entries.toSorted((a, b) => isFolder(b) - isFolder(a));
    fill(crumbs, crumbsOf(folder, browse));
    fill(
      list,
      foldersFirst.map(row),
      !entries.length && h("p.hint", {}, "This folder is empty. Drop files here to upload them."),
      listing.truncated && button("Show more", () => browse(folder, entries.length)),
    );
  }

  function row(entry) {
    const path = pathOf(entry.name);
    const open = () => {
      choose(list.children, element);
      if (isFolder(entry)) return browse(path);
      if (entry.type === "symlink") return browse(path).catch(() => look(entry, path));
      return look(entry, path);
    };
    const element = h(
      "button.entry",
      { onclick: open, "data-type": entry.type },
      icon(isFolder(entry) ? "folder" : "file"),
      h("span.name", {}, entry.name),
      entry.type === "file" && h("span.hint", {}, size(entry.size)),
    );
    return element;
  }

  async function look({ name }, path) {
    const turn = ++latest;
    const body = await link
      .call("file:read", { path })
      .then(contents, (error) => placeholder("file", "No preview", error.message));
    if (turn !== latest) return;
    const save = button("Download", () => download(name, path), { symbol: "download" });
    const heading = h(
      "div.toolbar",
      {},
      h("strong.grow", {}, name),
      link.tools.has("file:download") && save,
    );
    fill(preview, heading, body);
  }

  function clearPreview() {
    latest += 1;
    fill(preview, placeholder("file", "No file chosen", "Choose one to read or download it."));
  }

  async function transfer(label, work) {
    try {
      return await work({ onProgress: (bytes) => fill(status, `${label}: ${size(bytes)}`) });
    } finally {
      fill(status);
    }
  }

  async function download(name, path) {
    const bytes = await transfer(name, (options) => link.session.download(path, options));
    // With its own type, a page of the agent's could be opened at the console's origin.
    const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async function upload(files) {
    for (const [file, path] of [...files].map((file) => [file, pathOf(file.name)])) {
      if ((await exists(link, path)) && !confirm(`Replace ${path}?`)) continue;
      await transfer(file.name, (options) => link.session.upload(path, file, options));
    }
    await browse(folder);
  }

  const chooser = h("input", { type: "file", multiple: true, hidden: true });
  chooser.onchange = () => upload(chooser.files).finally(() => (chooser.value = ""));
  const toolbar = h(
    "div.toolbar",
    {},
    crumbs,
    status,
    iconButton("refresh", "Refresh", () => browse(folder)),
    link.tools.has("file:upload") && button("Upload", () => chooser.click(), { symbol: "upload" }),
    chooser,
  );
  const ondrop = (event) => {
    event.preventDefault();
    upload(event.dataTransfer.files);
  };
  const dropZone = { ondrop, ondragover: (event) => event.preventDefault() };
  const element = h("section.panel", dropZone, toolbar, h("div.two-columns", {}, list, preview));
  clearPreview();
  return { element, show: () => browse(folder).catch(() => browse(".")) };
}

function isFolder(entry) {
  return entry.type === "directory";
}

/** Asked afresh, since the agent may have made the file after the folder was listed. */
async function exists(link, path) {
  const cut = path.lastIndexOf("/") + 1;
  for (let offset = 0; ;) {
    const { entries, truncated } = await link.call("file:list", {
      path: path.slice(0, cut),
      offset,
    });
    if (entries.some(({ name }) => name === path.slice(cut))) return true;
    if (!truncated || !entries.length) return false;
    offset += entries.length;
  }
}

function crumbsOf(folder, browse) {
  const names = folder.split("/").filter(Boolean);
  return ["/", ...names].map((name, depth) =>
    h("button", { onclick: () => browse(`/${names.slice(0, depth).join("/")}`) }, name),
  );
}

function contents({ content, image, next }) {
  if (isPicture(image)) return h("div.contents", {}, picture(image));
  const more = next && h("p.hint", {}, "This is the start. Download the file for the rest.");
  return h("div.contents", { tabIndex: 0 }, h("pre", {}, content), more);
}
