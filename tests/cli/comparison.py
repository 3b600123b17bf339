"""The table of commands that Nomad's CLI and ours must answer alike.

The rows of a chapter run in order, first through Nomad's CLI and then through ours. `$me` differs between the two,
so that each changes only its own objects. `$alloc` and the other names in `LOOKUPS` are looked up when a row runs.
"""

from typing import NamedTuple

from tests.cli.harness import HOST_VOLUME, QUICK_UPDATE, STEPPE, jobspec


class Row(NamedTuple):
    line: str
    code: int = 0
    until: str | None = None  # Output is compared only as far as this text.
    without: str = ""  # Lines that match this pattern are not compared.


SERVICE = """
network {
  port "http" {}
}
service {
  provider = "nomad"
  name     = "$me"
  port     = "http"
  tags     = ["b", "a"]
  check {
    type     = "tcp"
    interval = "1s"
    timeout  = "1s"
  }
}
"""
FILES = {
    "web.hcl": jobspec(
        "$me",
        group=QUICK_UPDATE + "\nscaling {\n min = 0\n max = 3\n}\ncount = 1",
        task='action "hi" {\n command = "/bin/echo"\n args = ["hi"]\n}\nrestart {\n delay = "0s"\n}',
        script="trap : USR1; echo one; echo two; echo three >&2; while true; do sleep 600 & wait; done",
    ),
    "canary.hcl": jobspec("$me-canary", group=QUICK_UPDATE.replace("}", "canary = 1\n}")),
    "big.hcl": jobspec("$me-big", job='type = "batch"', memory=9_000_000),
    "call.hcl": jobspec("$me-call", job='type = "batch"\nparameterized {}', script="true"),
    "cron.hcl": jobspec("$me-cron", job='type = "batch"\nperiodic {\n crons = ["0 0 29 2 *"]\n}', script="true"),
    "service.hcl": jobspec("$me-service", group=QUICK_UPDATE.replace("}", 'health_check = "task_states"\n}') + SERVICE),
    "sticky.hcl": jobspec(
        "$me-db", group=QUICK_UPDATE + '\nvolume "d" {\n type = "host"\n source = "$me"\n sticky = true\n}'
    ),
    "volume.hcl": HOST_VOLUME % "$me",
    "plugin.hcl": jobspec(
        "$me-plugin",
        job='type = "system"',
        task='csi_plugin {\n id = "$me"\n type = "monolith"\n}',
        script=f"exec {STEPPE} csi-plugin -dir $NOMAD_ALLOC_DIR/data",
        memory=256,
    ),
    "csi.hcl": HOST_VOLUME.replace('"host"', '"csi"\nid = "$me"\ncapacity_min = "16MiB"').replace("mkdir", "$me")
    % "$me",
    "pool.hcl": 'node_pool "$me" {\n description = "A pool"\n meta {\n a = "b"\n }\n}',
    "policy.hcl": 'namespace "*" {\n policy = "read"\n}\n',
}


def is_up_again(task):
    return task["Restarts"] and task["Events"][-1]["Type"] == "Started"


# A route, and how to pick the value from its reply. A row waits until there is one.
LOOKUPS = {
    "alloc": ("job/$me/allocations", lambda found: next(a["ID"] for a in found if a["ClientStatus"] == "running")),
    "restarted": (
        "job/$me/allocations",
        lambda found: is_up_again(found[0]["TaskStates"]["work"]) and found[0]["JobID"],
    ),
    "node": ("nodes", lambda found: found[0]["ID"]),
    "eval": ("job/$me-big/evaluations", lambda found: next(e["ID"] for e in found if e["Status"] == "complete")),
    "deployment": ("job/$me-canary/deployment", lambda found: found["ID"]),
    "healthy": (
        "job/$me-canary/deployment",
        lambda d: d["Status"] == "running" and d["TaskGroups"]["main"]["HealthyAllocs"] and d["ID"],
    ),
    "policy": ("scaling/policies?job=$me", lambda found: found[0]["ID"]),
    "volume": ("volumes?type=host", lambda found: found[0]["ID"]),
    "ended": ("allocations", lambda found: all(a["ClientStatus"] != "running" for a in found) and " "),
    "claim": ("volumes/claims", lambda found: found[0]["ID"]),
    "plugin": ("plugins?type=csi&prefix=$me", lambda found: found[0]["ControllersHealthy"] and found[0]["ID"]),
    "snapshot": ("volumes/snapshot?plugin_id=$me", lambda found: found["Snapshots"][0]["ID"]),
    "checked": ("service/$me", lambda found: found[0]["AllocID"]),
    "registration": ("service/$me", lambda found: found[0]["ID"]),
    "token": ("acl/tokens", lambda found: next(t["AccessorID"] for t in found if t["Type"] == "client")),
    "role": ("acl/roles", lambda found: found[0]["ID"]),
}

MONITOR = "Monitoring evaluation"
ADVICE = "To submit the job"
USAGE = r"MHz|Uptime|Client Desc"

CHAPTERS = {
    "jobs": [
        Row("job validate web.hcl"),
        Row("job plan -verbose web.hcl", 1, until="Scheduler dry-run"),
        Row("job run web.hcl", until=MONITOR),
        Row("job plan -var release=2 web.hcl", 1, until="- All tasks"),
        Row("job run -check-index 1 web.hcl", 1),
        Row("job status -verbose -evals $me"),
        Row("job status -short $me"),
        Row("job status missing", 1),
        Row("status $me"),
        Row("job inspect -t '{{.ID}} {{.Version}}' $me"),
        Row("job inspect -hcl $me"),
        Row("job allocs $me"),
        Row("job deployments -latest $me"),
        Row("alloc status $alloc", without=USAGE),
        Row("alloc status -short $alloc"),
        Row("status $alloc", without=USAGE),
        Row("alloc logs $alloc"),
        Row("alloc logs -stderr -job $me"),
        Row("alloc logs -tail -n 1 $alloc work"),
        Row("alloc fs $alloc alloc/logs", without="fifo"),
        Row("alloc fs -stat $alloc alloc/logs/work.stdout.0"),
        Row("alloc fs -tail -c 4 $alloc alloc/logs/work.stdout.0"),
        Row("alloc exec $alloc /bin/sh -c 'echo $$RELEASE; exit 3'", 3),
        Row("job action -job $me -group main -task work hi"),
        Row("alloc signal -s SIGUSR1 $alloc"),
        Row("alloc restart $alloc work"),
        Row("job restart -yes $restarted"),
        Row("alloc stop -no-shutdown-delay $alloc", until=MONITOR),
        Row("job tag apply -name first -description Good $me"),
        Row("job run -var release=2 web.hcl", until=MONITOR),
        Row("job history -p $me", without=r"Scaling|^}|^Stable"),
        Row("job revert $me first", until=MONITOR),
        Row("job tag unset -name first $me"),
        Row("job scale -detach $me 0"),
        Row("job scaling-events $me"),
        Row("scaling policy list -job $me"),
        Row("scaling policy info $policy"),
        Row("job eval -detach $me"),
        Row("job restart -yes missing", 1),
        Row("job stop $me", until=MONITOR),
        Row("job start -detach $me"),
        Row("job stop -purge -detach $me"),
    ],
    "batch": [
        Row("job plan big.hcl", 1, until=ADVICE),
        Row("job run big.hcl", 2),
        Row("job status $me-big", until="Placement Failure"),
        Row("eval list -job $me-big -status blocked"),
        Row("eval status $eval", without="^main|Annotations|^Task Group +Ignore"),
        Row("eval delete -yes $eval", 1, until=""),
        Row("job run call.hcl"),
        Row("job dispatch $me-call", until=MONITOR),
        Row("job status $me-call", until="Parameterized Job Summary"),
        Row("job run cron.hcl"),
        Row("job periodic force -detach $me-cron"),
        Row("job status -short $me-cron"),
        Row("job stop -purge -detach $me-big"),
    ],
    "deployments": [
        Row("job run canary.hcl", until=MONITOR),
        Row("job run -detach -var release=2 canary.hcl"),
        Row("deployment status $healthy"),
        Row("deployment list -filter 'JobID == \"$me-canary\"'"),
        Row("deployment pause $deployment"),
        Row("deployment resume -detach $deployment"),
        Row("deployment promote -detach $deployment"),
        Row("deployment status -monitor $deployment", until="Monitoring"),
        Row("job promote $me-canary", 1),
        Row("deployment unblock $deployment", 1),
        Row("job run -detach -var release=3 canary.hcl"),
        Row("deployment fail -detach $healthy"),
        Row("job stop -purge -detach $me-canary"),
    ],
    "nodes": [
        Row("node status"),
        Row("node status -verbose -os"),
        Row("node status -self", until="Node Events", without=USAGE),
        Row("node status -short $node", until="Allocations"),
        Row("node meta apply -node-id $node rack=r1"),
        Row("node meta read"),
        Row("node eligibility -disable $node"),
        Row("node eligibility -enable -self"),
        Row("node drain -enable -yes -detach $node"),
        Row("node drain -disable -self"),
        Row("node pool apply pool.hcl"),
        Row("node pool list"),
        Row("node pool info $me"),
        Row("node pool nodes default"),
        Row("node pool jobs $me"),
        Row("node pool delete $me"),
    ],
    "cluster": [
        Row("namespace apply -description Mine $me"),
        Row("namespace list"),
        Row("namespace status $me"),
        Row("namespace inspect -t '{{.Description}}' $me"),
        Row("namespace delete $me"),
        Row("operator scheduler set-config -preempt-batch-scheduler=true"),
        Row("operator scheduler get-config"),
        Row("operator raft list-peers"),
        Row("operator api -X GET /v1/regions"),
        Row("server members", until="true"),
        Row("agent-info -t '{{.Member.Name}}'"),
        Row("system gc"),
        Row("system reconcile summaries"),
    ],
    "volumes": [
        Row("volume create -detach volume.hcl"),
        Row("volume status -type host -t '{{range .}}{{.Name}}{{end}}'"),
        Row("volume status -type host $volume", without="^State"),
        Row("job run sticky.hcl", until=MONITOR),
        Row("volume claim list -job $me-db -t '{{range .}}{{.VolumeName}}{{end}}'"),
        Row("job stop $me-db", until=MONITOR),
        Row("volume claim delete -y $claim"),
        Row("volume delete -type host $ended $volume"),
    ],
    "csi": [
        Row("job run -detach plugin.hcl"),
        Row("plugin status $plugin", until="Allocations"),
        Row("volume create csi.hcl"),
        Row("volume status -type csi $me", without="^State|^External ID"),
        Row("volume snapshot create $me first", until="\n"),
        Row("volume snapshot list -plugin $me", until="\n"),
        Row("volume snapshot delete $me $snapshot"),
        Row("volume detach $me $node"),
        Row("volume delete $me"),
        Row("volume deregister $me", 1),
        Row("volume register csi.hcl", 1),
        Row("job stop -purge -detach $me-plugin"),
    ],
    "services": [
        Row("job run service.hcl", until=MONITOR),
        Row("service list -t '{{len .}}'"),
        Row("service info $me"),
        Row("service info -verbose $me"),
        Row("alloc checks $checked", without="^ID|^Status =|^Output"),
        Row("alloc status $checked", until="Task Resources", without="healthiness"),
        Row("service delete $me $registration"),
        Row("job stop -purge -detach $me-service"),
    ],
    "variables": [
        Row("var put $me/a x=1 y=2"),
        Row("var put $me/a x=2", 1),
        Row("var put -force $me/a x=3"),
        Row("var get -out table $me/a"),
        Row("var get -item x $me/a"),
        Row("var get $me/missing", 1),
        Row("var list $me"),
        Row("var list -out table $me"),
        Row("var lock $me/lock true"),
        Row("var purge $me/a"),
        Row("operator root keyring list"),
    ],
    "acl": [
        Row("acl bootstrap", 1),
        Row("acl policy apply -description Reading $me policy.hcl"),
        Row("acl policy list"),
        Row("acl policy info $me"),
        Row("acl policy self"),
        Row("acl role create -name $me -policy $me"),
        Row("acl role update -description Readers $role"),
        Row("acl role list"),
        Row("acl role info -by-name $me"),
        Row("acl policy apply -namespace default -job web -group g $me policy.hcl"),
        Row("acl policy info $me"),
        Row("acl token create -name $me -policy $me -role-name $me -ttl 1h"),
        Row("acl token update -name other $token"),
        Row("acl token info $token"),
        Row("acl token list", without="^Bootstrap"),
        Row("acl token self"),
        Row("acl token delete $token"),
        Row("acl role delete $role"),
        Row("acl policy delete $me"),
    ],
    "snapshots": [
        Row("operator snapshot save $me.snap"),
        Row("operator snapshot inspect $me.snap", until=""),
    ],
}
