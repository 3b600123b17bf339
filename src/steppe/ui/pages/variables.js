// Variables. Values stay hidden until asked for, and a save never overwrites a change that the user has not seen.
import { path, put, remove } from "../lib/api.js";
import { draw, h } from "../lib/dom.js";
import { link, to } from "../lib/links.js";
import { go } from "../lib/page.js";
import { confirmed } from "../parts/actions.js";
import {
  badge,
  button,
  buttonLink,
  card,
  empty,
  facts,
  field,
  form,
  heading,
  notice,
  prose,
  row,
  when,
} from "../parts/basics.js";
import { column, filters, namespaceColumn, pairsTable, table } from "../parts/table.js";

const route = (name) => path`var/${name}`.replaceAll("%2F", "/");
const trail = () => [link("/ui/variables", "Variables")];

export function showVariables(page) {
  const none = () => empty("No variables yet", "Variables hold settings and secrets for tasks, encrypted at rest.");
  page.live({
    route: "vars",
    query: { namespace: "*" },
    render(variables) {
      const [controls, passed] = filters(page, "Filter variables", variables, (each) => each.Path, {
        namespace: (each) => each.Namespace,
      });
      const columns = [
        column(
          "Path",
          (each) => row(link(to.variable(each.Path, each.Namespace), each.Path), each.Lock && badge("locked")),
          (each) => each.Path,
        ),
        namespaceColumn(variables),
        column(
          "Changed",
          (each) => when(each.ModifyTime),
          (each) => each.ModifyTime,
        ),
      ];
      return [
        heading("Variables", { actions: buttonLink("New variable", "/ui/variables/new", "primary") }),
        h("section.card", variables.length ? [controls, table(page, columns, passed)] : none()),
      ];
    },
  });
}

export async function showVariable(page, name, namespace) {
  if (page.param("edit")) return edit(page, await page.get(route(name), { namespace }));
  let revealed = false;
  const toggle = () => {
    revealed = !revealed;
    page.redraw();
  };
  const shown = (items) =>
    Object.fromEntries(Object.entries(items ?? {}).map(([key, value]) => [key, revealed ? value : "••••••••"]));
  page.live({
    route: route(name),
    query: { namespace },
    render: (variable) => [
      heading(name, {
        trail: [...trail(), namespace],
        status: variable.Lock && badge("locked"),
        actions: [buttonLink("Edit", `${to.variable(name, namespace)}?edit=true`), deleteButton(page, variable)],
      }),
      facts({ Created: when(variable.CreateTime), Changed: when(variable.ModifyTime) }),
      card("Items", pairsTable(shown(variable.Items)), button(revealed ? "Hide values" : "Show values", toggle)),
    ],
  });
}

function deleteButton(page, { Path, Namespace, ModifyIndex }) {
  return confirmed(page, "Delete", {
    question: `Delete ${Path}?`,
    details: () => h("p", "This cannot be undone."),
    done: "The variable is deleted",
    async work() {
      await remove(route(Path), { namespace: Namespace, cas: ModifyIndex }).catch(explainClash);
      go("/ui/variables");
    },
  });
}

/** The reply to a clash is the variable itself, which must not be shown as an error's text. */
function explainClash(error) {
  throw error.status === 409
    ? new Error("Someone else has written or locked this variable. Open it again to see.")
    : error;
}

export function showNewVariable(page) {
  edit(page, { Path: "", Namespace: "default", ModifyIndex: 0, Items: { "": "" } });
}

function edit(page, { Path, Namespace, ModifyIndex, Items = {} }) {
  const problem = h("div");
  const originals = new WeakMap(); // A text area changes line endings, so a value that was not edited is sent as it came.
  const item = ([key, value]) => {
    const area = h("textarea", { rows: 1, spellcheck: "false", "aria-label": "Value", placeholder: "Value" }, value);
    originals.set(area, [area.value, value]);
    const input = h("input.mono", { value: key, required: true, "aria-label": "Key", placeholder: "Key" });
    const line = h(
      "div.item",
      input,
      area,
      button("Remove", () => line.remove()),
    );
    return line;
  };
  const items = h("div.stack", Object.entries(Items).map(item));
  const save = async (values) => {
    const [name, namespace] = [values.get("path").replace(/^\/+|\/+$/g, ""), values.get("namespace")];
    const pairs = [...items.children].map(({ children: [input, area] }) => {
      const [asShown, original] = originals.get(area);
      return [input.value, area.value === asShown ? original : area.value];
    });
    try {
      if (new Set(pairs.map(([key]) => key)).size < pairs.length) throw new Error("Two items have the same key.");
      if (name.includes(".")) throw new Error("A path cannot hold a dot.");
      await put(route(name), { Items: Object.fromEntries(pairs) }, { namespace, cas: ModifyIndex }).catch(explainClash);
      go(to.variable(name, namespace));
    } catch (error) {
      draw(problem, notice("bad", prose(error.message)));
    }
  };
  const input = (name, value, placeholder) =>
    h("input", { name, value, placeholder, required: true, readonly: ModifyIndex > 0 });
  const fields = h(
    "div.body.stack",
    h(
      "div.halves",
      field("Path", input("path", Path, "nomad/jobs/web")),
      field("Namespace", input("namespace", Namespace)),
    ),
    items,
    problem,
    row(
      button("Add an item", () => items.append(item(["", ""]))),
      h("span.grow"),
      h("button.primary", "Save"),
    ),
  );
  draw(page.top, [
    heading(Path ? `Edit ${Path}` : "New variable", { trail: trail() }),
    h("section.card", form(save, fields)),
  ]);
}
