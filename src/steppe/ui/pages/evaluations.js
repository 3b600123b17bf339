// The scheduler's decisions.
import { path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { short } from "../lib/format.js";
import { jobLink, link, nodeLink, to } from "../lib/links.js";
import { go } from "../lib/page.js";
import { badge, card, empty, facts, heading, moment, notice, prose, select } from "../parts/basics.js";
import { allocColumns, evalColumns, inReadingOrder } from "../parts/columns.js";
import { askFor, namespaceColumn, PAGE_ROWS, plainTable, searchBox, serverPager, table } from "../parts/table.js";
import { placementFailures } from "../parts/why.js";

const STATUSES = [["", "Any status"], "pending", "blocked", "complete", "failed", "canceled"];

export function showEvaluations(page) {
  if (page.param("currentEval")) return go(to.evaluation(page.param("currentEval")), { replace: true });
  page.live({
    route: "evaluations",
    query: () => ({
      namespace: "*",
      reverse: true,
      per_page: PAGE_ROWS,
      next_token: page.param("next"),
      prefix: page.param("q").trim(),
      status: page.param("status"),
    }),
    gapMs: 2000,
    render: (evaluations, _, headers) => [
      heading("Evaluations"),
      h(
        "section.card",
        h(
          "div.toolbar",
          searchBox(page, "Start of an ID", (q) => askFor(page, { q })),
          select("Status", STATUSES, page.param("status"), (status) => askFor(page, { status })),
        ),
        evaluations.length
          ? plainTable([...evalColumns, namespaceColumn(evaluations)], evaluations)
          : empty("No evaluations found", "The scheduler makes one whenever a job or its nodes change."),
        serverPager(page, headers),
      ),
    ],
  });
}

export function showEvaluation(page, id) {
  page.live({
    route: path`evaluation/${id}`,
    query: { related: true },
    more: () => page.get(path`evaluation/${id}/allocations`, { task_states: false }),
    render: (evaluation, allocs) => [
      heading(`Evaluation ${short(id)}`, {
        trail: [link("/ui/evaluations", "Evaluations")],
        status: badge(evaluation.Status),
      }),
      facts({
        Job: jobLink(evaluation.JobID, evaluation.Namespace),
        Trigger: evaluation.TriggeredBy,
        Node: nodeLink(evaluation.NodeID),
        Priority: evaluation.Priority,
        Created: moment(evaluation.CreateTime),
        "Waits until": moment(evaluation.WaitUntil),
      }),
      evaluation.StatusDescription && notice("quiet", prose(evaluation.StatusDescription)),
      evaluation.FailedTGAllocs && card("Not placed", placementFailures(evaluation.FailedTGAllocs)),
      card(
        "Placed",
        table(page, allocColumns({ tasks: false }), inReadingOrder(allocs), { none: empty("It placed nothing") }),
      ),
      evaluation.RelatedEvals?.length > 0 &&
        card("Related", table(page, evalColumns, evaluation.RelatedEvals, { name: "related" })),
    ],
  });
}
