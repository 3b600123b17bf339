// The difference between two versions of a job, as the API gives it.
import { h } from "../lib/dom.js";
import { duration } from "../lib/format.js";

const MARKS = { Added: "+", Deleted: "−", Edited: "~" };
// The API gives these fields in nanoseconds.
const DURATIONS = /^(\w*(Time|Timeout|Deadline|Delay|Interval|After)|Stagger|Splay|Grace|TTL)$/;
const changed = (parts) => (parts ?? []).filter((part) => part.Type !== "None");

export function diffView(diff) {
  const lines = inside(diff, 0).flat(Infinity);
  return lines.length ? h("div.diff", lines) : h("p.body.muted", "The definition is the same.");
}

function line(part, depth, ...content) {
  return h(
    "div",
    { class: part.Type.toLowerCase(), style: { "--depth": depth } },
    h("b", MARKS[part.Type]),
    h("span", content, part.Annotations?.length > 0 && h("em", part.Annotations.join(", "))),
  );
}

function inside(part, depth) {
  const block = (label) => (child) => [line(child, depth, label(child.Name)), inside(child, depth + 1)];
  return [
    changed(part.Fields).map((field) => line(field, depth, `${field.Name}: `, values(field))),
    changed(part.Objects).map(block((name) => name)),
    changed(part.TaskGroups).map(block((name) => `group "${name}"`)),
    changed(part.Tasks).map(block((name) => `task "${name}"`)),
  ];
}

function values({ Type, Name, ...field }) {
  const readable = (text) => (DURATIONS.test(Name) && /^\d+$/.test(text) ? duration(Number(text)) : text);
  const [Old, New] = [readable(field.Old), readable(field.New)];
  return Type === "Edited" ? [h("del", Old || '""'), " → ", h("ins", New || '""')] : New || Old || '""';
}
