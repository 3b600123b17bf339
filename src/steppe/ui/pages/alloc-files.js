// An allocation's folder.
import { path, request } from "../lib/api.js";
import { draw, h } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { link, to } from "../lib/links.js";
import { toast } from "../parts/actions.js";
import { button, empty, failure, muted, when } from "../parts/basics.js";
import { column, compare, plainTable } from "../parts/table.js";

const SHOWN_BYTES = 500_000;
const SHOWN_FILES = 2000;

export async function mountFiles(page, alloc) {
  const parts = page.param("path").split("/").filter(Boolean);
  const href = (steps) => to.alloc(alloc.ID) + path`/files?path=${steps.join("/")}`;
  const steps = [link(href([]), "allocation"), ...parts.map((name, at) => link(href(parts.slice(0, at + 1)), name))];
  const trail = h(
    "nav.trail",
    { "aria-label": "Folders" },
    steps.map((step) => h("span", step)),
  );
  const ask = (verb, query) =>
    request("GET", path`client/fs/${verb}/${alloc.ID}`, {
      query: { path: `/${parts.join("/")}`, ...query },
      signal: page.signal,
    });
  try {
    const info = await (await ask("stat")).json();
    const content = info.IsDir
      ? listing(await (await ask("ls")).json(), (name) => href([...parts, name]))
      : preview(await (await ask("readat", { offset: 0, limit: SHOWN_BYTES })).text(), info);
    const save = () => download(ask("cat"), info.Name).catch((error) => toast(error.message, "bad"));
    const tools = !info.IsDir && [h("span.grow.muted", bytes(info.Size)), button("Download", save)];
    draw(page.rest, h("section.card", h("div.toolbar", trail, tools), content));
  } catch (error) {
    draw(page.rest, [trail, failure(error)]);
  }
}

function listing(files, href) {
  const columns = [
    column("Name", (file) => link(href(file.Name), file.Name, file.IsDir && "/")),
    column("Mode", (file) => file.FileMode, null, "mono"),
    column("Size", (file) => !file.IsDir && bytes(file.Size), null, "number"),
    column("Changed", (file) => when(file.ModTime)),
  ];
  files.sort((a, b) => b.IsDir - a.IsDir || compare(a.Name, b.Name));
  return [
    files.length ? plainTable(columns, files.slice(0, SHOWN_FILES)) : empty("This folder is empty"),
    files.length > SHOWN_FILES && h("p.body", muted(`These are the first ${SHOWN_FILES} of ${files.length}.`)),
  ];
}

function preview(text, info) {
  if (text.includes("\0")) return empty("This file is not text", "Download it to look inside.");
  return [
    info.Size > SHOWN_BYTES && h("p.body", muted(`This is the first ${bytes(SHOWN_BYTES)}. Download it for the rest.`)),
    h("pre.console", { tabindex: 0, "data-empty": "This file is empty." }, text),
  ];
}

async function download(asking, name) {
  const content = new Blob([await (await asking).blob()], { type: "application/octet-stream" });
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
