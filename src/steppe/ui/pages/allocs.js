// The list of all allocations. There may be very many, so the server filters them and cuts them into pages.
import { h } from "../lib/dom.js";
import { empty, heading, select } from "../parts/basics.js";
import { allocColumns } from "../parts/columns.js";
import { askFor, namespaceColumn, PAGE_ROWS, plainTable, searchBox, serverPager } from "../parts/table.js";

const STATUSES = ["running", "pending", "complete", "failed", "lost", "unknown"];

export function showAllocs(page) {
  const status = () => STATUSES.find((each) => each === page.param("status")) ?? "";
  page.live({
    route: "allocations",
    query: () => ({
      namespace: "*",
      per_page: PAGE_ROWS,
      next_token: page.param("next"),
      prefix: page.param("q").trim(),
      filter: status() && `ClientStatus == "${status()}"`,
    }),
    gapMs: 2000,
    render: (allocs, _, headers) => [
      heading("Allocations"),
      h(
        "section.card",
        h(
          "div.toolbar",
          searchBox(page, "Start of an ID", (q) => askFor(page, { q })),
          select("Status", [["", "Any status"], ...STATUSES], status(), (status) => askFor(page, { status })),
        ),
        allocs.length
          ? plainTable([...allocColumns(), namespaceColumn(allocs)], allocs)
          : empty("No allocations found", "An allocation is one replica of a job, on one node."),
        serverPager(page, headers),
      ),
    ],
  });
}
