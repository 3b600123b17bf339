// Tables that sort, filter and come in pages, so that a long list costs no more to draw than a short one.
import { h } from "../lib/dom.js";
import { number, sentence } from "../lib/format.js";
import { empty, muted, row, select } from "./basics.js";

export const PAGE_ROWS = 50;
const TYPING_MS = 150; // A search waits for a pause, so that a large fleet is not drawn for each letter.
let typing;
const collator = new Intl.Collator("en", { numeric: true });
export const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));

/** `cell(item)` draws it. With `key(item)`, it sorts. */
export const column = (title, cell, key, kind) => ({ title, cell, key, kind });
export const textColumn = (title, key) => column(title, key, key);
export const numberColumn = (title, key, format = number) => column(title, (item) => format(key(item)), key, "number");

export function plainTable(columns, items, header = ({ title, kind }) => h("th", { class: kind }, title)) {
  const shown = columns.filter(Boolean);
  const line = (item) =>
    h(
      "tr",
      shown.map(({ cell, kind }) => h("td", { class: kind }, cell(item))),
    );
  return h("div.scroll", h("table", h("thead", h("tr", shown.map(header))), h("tbody", items.map(line))));
}

/** `name` tells apart the tables of one page in its address. `none` shows when there are no items. */
export function table(page, columns, items, { name = "", none = empty("Nothing matches the filter") } = {}) {
  if (!items.length) return none;
  const [sortParam, pageParam] = [`${name}sort`, `${name}page`];
  const order = page.param(sortParam);
  const sign = order.startsWith("-") ? -1 : 1;
  const by = columns.find((each) => each?.key && each.title === order.replace(/^-/, ""));
  const sorted = by ? items.toSorted((a, b) => sign * compare(by.key(a), by.key(b))) : items;
  const last = Math.ceil(items.length / PAGE_ROWS) - 1;
  const at = Math.max(0, Math.min(Math.trunc(page.param(pageParam)) || 0, last));
  const header = (each) => {
    const onclick = () =>
      page.set({ [sortParam]: order === each.title ? `-${each.title}` : each.title, [pageParam]: 0 });
    const attributes = { class: each.kind, "aria-sort": each === by && (sign > 0 ? "ascending" : "descending") };
    return h("th", attributes, each.key ? h("button", { type: "button", onclick }, each.title) : each.title);
  };
  const [start, end] = [at * PAGE_ROWS, Math.min((at + 1) * PAGE_ROWS, items.length)];
  const turn = (next) => next >= 0 && next <= last && (() => page.set({ [pageParam]: next }));
  return [
    plainTable(columns, sorted.slice(start, end), header),
    last > 0 && pager(`${number(start + 1)}–${number(end)} of ${number(items.length)}`, turn(at - 1), turn(at + 1)),
  ];
}

function pager(text, back, forth, backLabel = "Previous") {
  const step = (label, onclick) => h("button", { type: "button", onclick, disabled: !onclick }, label);
  return h("footer.pager", muted(text), row(step(backLabel, back), step("Next", forth)));
}

/** Changes what the server is asked for, for lists that it filters and cuts into pages. */
export function askFor(page, changes) {
  page.set({ next: "", ...changes });
  page.refresh();
}

export function serverPager(page, headers) {
  const next = headers.get("X-Nomad-NextToken");
  const back = page.param("next") && (() => askFor(page, {}));
  return (next || back) && pager("", back || null, next && (() => askFor(page, { next })), "First");
}

export function searchBox(page, label, change = (q) => page.set({ q, page: 0 })) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => page.signal.aborted || change(target.value), TYPING_MS);
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, value: page.param("q"), oninput });
}

/**
 * A search box over `text(item)`, and a menu for each of `menus`, which maps a name to a function of an item.
 * Returns the controls, and the items that pass.
 */
export function filters(page, label, items, text, menus = {}) {
  const words = page.param("q").toLowerCase().split(" ").filter(Boolean);
  let passed = items.filter((item) => words.every((word) => text(item).toLowerCase().includes(word)));
  const controls = Object.entries(menus).map(([name, pick]) => {
    const chosen = page.param(name);
    const values = [...new Set([chosen, ...items.map(pick)])].filter(Boolean).sort(compare);
    if (chosen) passed = passed.filter((item) => pick(item) === chosen);
    const choose = (value) => page.set({ [name]: value, page: 0 });
    return (chosen || values.length > 1) && select(sentence(name), [["", `Any ${name}`], ...values], chosen, choose);
  });
  const tally = passed.length < items.length && muted(`${number(passed.length)} of ${number(items.length)}`);
  return [h("div.toolbar", searchBox(page, label), controls, tally), passed];
}

/** Only where it says something: most clusters have one namespace. */
export function namespaceColumn(items) {
  return items.some((item) => item.Namespace !== "default") ? textColumn("Namespace", (item) => item.Namespace) : null;
}

export function pairsTable(values) {
  const pairs = Object.entries(values ?? {}).sort(([a], [b]) => compare(a, b));
  const columns = [column("Name", ([name]) => name, null, "mono"), column("Value", ([, value]) => value, null, "mono")];
  return pairs.length ? plainTable(columns, pairs) : empty("None");
}
