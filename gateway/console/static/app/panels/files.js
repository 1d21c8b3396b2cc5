// The box's files, as they change: browsing, looking at one, uploading and downloading.

import { TowlineError } from "../../towline.js";
import { button, choose, fill, h, iconButton, newestOnly, placeholder } from "../dom.js";
import { size } from "../format.js";
import { icon } from "../icons.js";
import { isPicture, picture } from "../output.js";
import { downloadFile, downloadFolder, droppedFiles, inFolder, upload } from "../transfers.js";

/** The least time between two listings of a folder that keeps changing. */
const RELIST_MS = 500;

export function filesPanel(link) {
  let folder = ".";
  let entries = [];
  let chosen;
  let chosenChanged = false;
  let shown = false;
  let watching;
  const crumbs = h("nav.crumbs", { "aria-label": "Path" });
  const status = h("span.hint", { role: "status" });
  const list = h("div.entries.scrolls");
  const preview = h("div.preview");

  /** List at least `count` entries, if there are that many. */
  async function browse(path, count = 1) {
    const from = folder;
    const found = [];
    let listing;
    do {
      listing = await link.call("file:list", { path, offset: found.length });
      found.push(...listing.entries);
    } while (listing.truncated && listing.entries.length && found.length < count);
    if (path === from && folder !== from) return; // the user has moved on meanwhile
    const moved = listing.path !== folder;
    [folder, entries] = [listing.path, found];
    if (moved) clearPreview();
    if (moved || !watching) watch();
    const focused = list.querySelector(":focus")?.dataset.name;
    fill(crumbs, crumbsOf(folder, browse).map(link.looking, link));
    fill(
      list,
      entries.toSorted((a, b) => isFolder(b) - isFolder(a)).map(row),
      !entries.length && h("p.hint", {}, "This folder is empty. Drop files here to upload them."),
      listing.truncated && button("Show more", () => browse(folder, entries.length + 1)),
    );
    [...list.children].find(({ dataset }) => focused && dataset.name === focused)?.focus();
  }

  const relist = newestOnly(async () => {
    if (!shown) return;
    await browse(folder, entries.length).catch(() => browse("."));
    if (chosenChanged && chosen) await look(chosen);
    await new Promise((resolve) => setTimeout(resolve, RELIST_MS));
  });

  function watch() {
    watching?.abort();
    if (!shown || !link.tools.has("file:watch")) return;
    const { signal } = (watching = new AbortController());
    const onEvent = ({ type, data }) => {
      chosenChanged ||=
        type !== "changes" || data.some(({ path }) => inFolder(folder, path) === chosen);
      relist();
    };
    link
      .call("file:watch", { path: folder, recursive: false }, { signal, onEvent })
      .catch(() => signal.aborted || (watching = undefined)); // the next listing tries again
  }

  function row(entry) {
    const path = inFolder(folder, entry.name);
    const open = () => {
      choose(list.children, element);
      if (isFolder(entry)) return browse(path);
      if (entry.type === "symlink") return browse(path).catch(() => look(path));
      return look(path);
    };
    const element = h(
      "button.entry",
      {
        onclick: open,
        "data-type": entry.type,
        "data-name": entry.name,
        "aria-current": path === chosen,
      },
      icon(isFolder(entry) ? "folder" : "file"),
      h("span.name", {}, entry.name),
      entry.type === "file" && h("span.hint", {}, size(entry.size)),
    );
    return link.looking(element);
  }

  async function look(path) {
    const scrolled = path === chosen && preview.querySelector(".contents")?.scrollTop;
    [chosen, chosenChanged] = [path, false];
    const body = await link
      .call("file:read", { path })
      .then(contents, (error) => placeholder("file", "No preview", error.message));
    if (path !== chosen) return;
    const save = button("Download", () => transfer(downloadFile, path), { symbol: "download" });
    const heading = h(
      "div.toolbar",
      {},
      h("strong.grow", {}, path.split("/").at(-1)),
      link.tools.has("file:download") && link.looking(save),
    );
    fill(preview, heading, body);
    body.scrollTop = scrolled || 0;
  }

  function clearPreview() {
    chosen = undefined;
    fill(preview, placeholder("file", "No file chosen", "Choose one to read or download it."));
  }

  async function transfer(work, ...operands) {
    try {
      await link.keepOpenFor(work(link, ...operands, (progress) => fill(status, progress)));
    } finally {
      fill(status);
    }
  }

  const uploadHere = (files) => transfer(upload, folder, files).finally(relist);
  const chooser = h("input", { type: "file", multiple: true, hidden: true });
  chooser.onchange = () => {
    uploadHere([...chooser.files].map((file) => [file.name, file]));
    chooser.value = "";
  };
  const saveFolder = () => transfer(downloadFolder, folder);
  const toolbar = h(
    "div.toolbar",
    {},
    crumbs,
    status,
    link.looking(iconButton("refresh", "Refresh", () => browse(folder))),
    link.tools.has("bash:exec") &&
      link.acting(iconButton("download", "Download this folder", saveFolder)), // it runs tar there
    link.tools.has("file:upload") &&
      link.acting(button("Upload", () => chooser.click(), { symbol: "upload" })),
    chooser,
  );
  const ondrop = async (event) => {
    event.preventDefault();
    if (!link.inControl) throw new TowlineError("Take over first, to upload to this session.");
    await uploadHere(await droppedFiles(event.dataTransfer));
  };
  const columns = h("div.two-columns", {}, list, preview);
  const unstarted = placeholder("folder", "No files yet", "The session hasn't started its box.");
  const dropZone = { ondrop, ondragover: (event) => event.preventDefault() };
  const element = h("section.panel", dropZone, toolbar, unstarted, columns);

  /** Listing would start the box, and the agent could no longer choose its options. */
  function sync() {
    const started = link.info.box || link.isOpen("file") || link.inControl;
    unstarted.hidden = started;
    toolbar.hidden = columns.hidden = !started;
    if (started && !watching && link.state !== "closed") relist();
  }

  for (const type of ["resources", "control"]) link.on(type, () => shown && sync());
  clearPreview();
  return {
    element,
    show() {
      shown = true;
      sync();
    },
    hide() {
      shown = false;
      watching?.abort();
      watching = undefined;
    },
  };
}

function isFolder(entry) {
  return entry.type === "directory";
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
