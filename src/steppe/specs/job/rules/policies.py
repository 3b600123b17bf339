"""Rules for the blocks that say when allocations are launched, restarted, moved, updated and scaled."""

import functools
import itertools
from collections.abc import Iterator

from steppe.errors import Invalid
from steppe.model.job.group import TaskGroup
from steppe.model.job.job import Job
from steppe.model.job.policies import (
    DisconnectStrategy,
    MigrateStrategy,
    ParameterizedJob,
    Periodic,
    ReschedulePolicy,
    RestartPolicy,
    ScalingPolicy,
    UpdateStrategy,
)
from steppe.model.record import SECOND_NS
from steppe.specs import cron
from steppe.specs.job.rules.common import not_negative, one_of, within


def launch_problems(job: Job) -> Iterator[str]:
    if job.periodic is not None and job.periodic.enabled:
        if not job.is_batch:
            yield 'Periodic can only be used with "batch" or "sysbatch" scheduler'
        yield from within("periodic", _periodic(job.periodic))
    if job.parameterized_job is not None:
        if not job.is_batch:
            yield 'Parameterized job can only be used with "batch" or "sysbatch" scheduler'
        yield from within("parameterized", _parameterized(job.parameterized_job))


def policy_problems(job: Job, group: TaskGroup) -> Iterator[str]:
    yield from _shared_policies(job.type, group.restart_policy, group.reschedule_policy, group.update, group.migrate)
    if group.disconnect is not None:
        yield from within("disconnect", _disconnect(job, group.disconnect))
    if group.scaling is not None:
        yield from within("scaling", _scaling(job, group.count, group.scaling))
    if group.max_run_duration_ns is not None and not (job.is_batch and group.max_run_duration_ns > 0):
        yield "max_run_duration must be positive, and is only for batch and sysbatch jobs"
    if group.max_client_disconnect_ns:
        yield "max_client_disconnect has been removed: use disconnect.lost_after"
    if group.stop_after_client_disconnect_ns:
        yield "stop_after_client_disconnect has been removed: use disconnect.stop_on_client_after"
    if group.prevent_reschedule_on_lost:
        yield "prevent_reschedule_on_lost has been removed: use disconnect.replace = false"


@functools.lru_cache(maxsize=256)
def _shared_policies(
    job_type: str,
    restart: RestartPolicy,
    reschedule: ReschedulePolicy | None,
    update: UpdateStrategy | None,
    migrate: MigrateStrategy | None,
) -> tuple[str, ...]:
    """Cached, since most jobs have the same few."""
    problems = within("restart", _restart(restart))
    for name, block, types in (
        ("reschedule", reschedule, ("service", "batch")),
        ("update", update, ("service", "system")),
        ("migrate", migrate, ("service",)),
    ):
        if block is not None and job_type not in types:
            problems.append(f'Job type "{job_type}" does not allow {name} block')
    if reschedule is not None and reschedule.enabled:
        problems += within("reschedule", _reschedule(reschedule))
    if update is not None:
        problems += within("update", _update(update))
    if migrate is not None:
        problems += within("migrate", _migrate(migrate))
    return tuple(problems)


def _seconds(duration_ns: int) -> str:
    return f"{duration_ns / SECOND_NS:.12g}s"


def _periodic(periodic: Periodic) -> Iterator[str]:
    yield from one_of("SpecType", periodic.spec_type, ("cron",))
    if bool(periodic.spec) == bool(periodic.specs):
        yield "set one of cron and crons"
    try:
        cron.time_zone(periodic.time_zone)
        for text in (*periodic.specs, *filter(None, [periodic.spec])):
            cron.parse_schedule(text)
    except Invalid as error:
        yield str(error)


def _parameterized(block: ParameterizedJob) -> Iterator[str]:
    yield from one_of("payload", block.payload, ("optional", "required", "forbidden"))
    if both := set(block.meta_required) & set(block.meta_optional):
        yield f"these keys are in both meta_required and meta_optional: {', '.join(sorted(both))}"


def restart_values(policy: RestartPolicy) -> Iterator[str]:
    """The rules that also hold for a task's own block."""
    yield from one_of("mode", policy.mode, ("fail", "delay"))
    yield from not_negative(attempts=policy.attempts, delay=policy.delay_ns, interval=policy.interval_ns)


def _restart(policy: RestartPolicy) -> Iterator[str]:
    yield from restart_values(policy)
    if policy.mode == "delay" and policy.attempts == 0:
        yield 'mode "delay" needs at least one attempt'
    if policy.interval_ns < 5 * SECOND_NS:
        yield f"interval must be at least 5s; got {_seconds(policy.interval_ns)}"
    if policy.attempts * policy.delay_ns > policy.interval_ns:
        yield (
            f"{policy.attempts} attempts with a delay of {_seconds(policy.delay_ns)} "
            f"do not fit in an interval of {_seconds(policy.interval_ns)}"
        )


def _reschedule(policy: ReschedulePolicy) -> Iterator[str]:
    problems = list(one_of("delay_function", policy.delay_function, ("constant", "exponential", "fibonacci")))
    if policy.unlimited and policy.attempts > 0:
        problems.append("set unlimited = false to limit the attempts")
    if policy.delay_ns < 5 * SECOND_NS:
        problems.append(f"delay must be at least 5s; got {_seconds(policy.delay_ns)}")
    if policy.delay_function != "constant" and policy.max_delay_ns < policy.delay_ns:
        problems.append(f"max_delay must be at least the delay of {_seconds(policy.delay_ns)}")
    if not policy.unlimited and policy.interval_ns < 15 * SECOND_NS:
        problems.append(f"interval must be at least 15s; got {_seconds(policy.interval_ns)}")
    yield from problems
    if not problems and not policy.unlimited and (needed_ns := _least_interval_ns(policy)) > policy.interval_ns:
        yield f"{policy.attempts} attempts need an interval of at least {_seconds(needed_ns)}"


def _least_interval_ns(policy: ReschedulePolicy) -> int:
    """Nomad's estimate, which for a growing delay is the last delay and not their sum."""
    if policy.delay_function == "constant":
        return policy.attempts * policy.delay_ns
    previous, delay = 0, policy.delay_ns
    for attempt in itertools.count(1):
        if attempt >= policy.attempts or delay >= policy.max_delay_ns:
            break
        previous, delay = delay, delay + (previous if policy.delay_function == "fibonacci" else delay)
    return min(delay, policy.max_delay_ns) + (policy.attempts - attempt) * policy.max_delay_ns


def _update(update: UpdateStrategy) -> Iterator[str]:
    yield from one_of("health_check", update.health_check, ("checks", "task_states", "manual"))
    yield from not_negative(
        max_parallel=update.max_parallel,
        canary=update.canary,
        min_healthy_time=update.min_healthy_time_ns,
        progress_deadline=update.progress_deadline_ns,
    )
    if update.auto_promote and update.canary == 0:
        yield "auto_promote needs at least one canary"
    if update.stagger_ns <= 0:
        yield "stagger must be greater than zero"
    healthy = f"healthy_deadline ({_seconds(update.healthy_deadline_ns)})"
    if update.min_healthy_time_ns >= update.healthy_deadline_ns:
        yield f"min_healthy_time ({_seconds(update.min_healthy_time_ns)}) must be less than {healthy}"
    if 0 < update.progress_deadline_ns <= update.healthy_deadline_ns:
        yield f"{healthy} must be less than progress_deadline ({_seconds(update.progress_deadline_ns)})"


def _migrate(migrate: MigrateStrategy) -> Iterator[str]:
    yield from not_negative(max_parallel=migrate.max_parallel, min_healthy_time=migrate.min_healthy_time_ns)
    if migrate.health_check or migrate.max_parallel:
        yield from one_of("health_check", migrate.health_check, ("checks", "task_states"))
    if migrate.min_healthy_time_ns > migrate.healthy_deadline_ns:
        yield "min_healthy_time must not be more than healthy_deadline"


def _disconnect(job: Job, block: DisconnectStrategy) -> Iterator[str]:
    yield from one_of(
        "reconcile", block.reconcile, ("best_score", "keep_original", "keep_replacement", "longest_running")
    )
    yield from not_negative(lost_after=block.lost_after_ns, stop_on_client_after=block.stop_on_client_after_ns)
    if block.stop_on_client_after_ns is not None:
        if block.lost_after_ns:
            yield "set only one of lost_after and stop_on_client_after"
        if job.is_system:
            yield "stop_on_client_after is only for service and batch jobs"


def _scaling(job: Job, count: int, policy: ScalingPolicy) -> Iterator[str]:
    if job.type == "system":
        yield "a system job cannot have a scaling block"
    yield from one_of("type", policy.type, ("horizontal",))
    yield from not_negative(min=policy.min)
    if policy.max < 0:
        yield "max is required, and cannot be negative"
    elif not policy.min <= count <= policy.max:
        yield f"the group's count of {count} must be from min ({policy.min}) to max ({policy.max})"
