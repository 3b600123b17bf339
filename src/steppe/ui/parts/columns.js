// The columns of the tables that several pages show.
import { sum } from "../lib/format.js";
import { allocLink, evalLink, jobLink, link, nodeLink, to } from "../lib/links.js";
import { badge, muted, row, tag, when } from "./basics.js";
import { column, compare, numberColumn, textColumn } from "./table.js";

export const hasEnded = (alloc) => ["complete", "failed", "lost"].includes(alloc.ClientStatus);

/** Those that have not ended come first. */
export function inReadingOrder(allocs) {
  return allocs.toSorted(
    (a, b) => hasEnded(a) - hasEnded(b) || compare(a.Name, b.Name) || b.CreateIndex - a.CreateIndex,
  );
}

export function allocStatus(alloc) {
  if (hasEnded(alloc)) return badge(alloc.ClientStatus);
  const { Canary, Healthy } = alloc.DeploymentStatus ?? {};
  return row(
    badge(alloc.ClientStatus),
    alloc.DesiredStatus !== "run" && tag("stopping"),
    Canary && tag("canary"),
    Healthy === false && badge("unhealthy"),
  );
}

const restarts = (alloc) => sum(Object.values(alloc.TaskStates ?? {}), (task) => task.Restarts);

export function allocColumns({ node = true, tasks = true } = {}) {
  return [
    column(
      "Name",
      (alloc) => link(to.alloc(alloc.ID), alloc.Name),
      (alloc) => alloc.Name,
    ),
    column("ID", (alloc) => allocLink(alloc.ID)),
    column("Status", allocStatus, (alloc) => alloc.ClientStatus),
    node
      ? column(
          "Node",
          (alloc) => nodeLink(alloc.NodeID, alloc.NodeName),
          (alloc) => alloc.NodeName,
        )
      : null,
    numberColumn("Version", (alloc) => alloc.JobVersion ?? alloc.Job.Version),
    tasks ? numberColumn("Restarts", restarts) : null,
    column(
      "Created",
      (alloc) => when(alloc.CreateTime),
      (alloc) => alloc.CreateTime,
    ),
  ];
}

export const evalColumns = [
  column("ID", (evaluation) => evalLink(evaluation.ID)),
  column(
    "Job",
    (evaluation) => jobLink(evaluation.JobID, evaluation.Namespace),
    (evaluation) => evaluation.JobID,
  ),
  column(
    "Status",
    (evaluation) => badge(evaluation.Status),
    (evaluation) => evaluation.Status,
  ),
  textColumn("Trigger", (evaluation) => evaluation.TriggeredBy),
  column("Outcome", (evaluation) =>
    evaluation.FailedTGAllocs ? badge("blocked", "not all placed") : muted(evaluation.StatusDescription),
  ),
  numberColumn("Priority", (evaluation) => evaluation.Priority),
  column(
    "Created",
    (evaluation) => when(evaluation.CreateTime),
    (evaluation) => evaluation.CreateTime,
  ),
];
