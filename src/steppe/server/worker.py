"""Takes evaluations one at a time, and turns each into a plan that the leader applies."""

import logging

from steppe.errors import Unavailable
from steppe.model.record import replace
from steppe.scheduler.schedule import schedule
from steppe.server.applier import Verdict
from steppe.server.broker import DELIVERY_LIMIT, Delivery
from steppe.server.columns import Columns
from steppe.server.desk import Desk
from steppe.server.sources import Pacer, Sources
from steppe.state.tables import EVALS

log = logging.getLogger(__name__)

PLAN_ATTEMPTS = 5  # In a row, without any progress.


class Worker:
    def __init__(self, desk: Desk, columns: Columns, sources: Sources) -> None:
        self._desk, self._columns, self._sources = desk, columns, sources

    async def run(self) -> None:
        pacer = Pacer(self._sources)
        while True:
            await self.work_on(await self._desk.dequeue())
            await pacer.breathe()

    async def work_on(self, delivery: Delivery) -> None:
        try:
            if delivery.exhausted:
                await self._desk.give_up(delivery, f"evaluation reached delivery limit ({DELIVERY_LIMIT})")
                await self._desk.ack(delivery, delivery.wait_index)
            else:
                await self._desk.ack(delivery, await self._process(delivery))
        except Unavailable:
            await self._desk.nack(delivery)
        except Exception:  # One job that breaks the scheduler must not stop the others.
            log.exception("evaluation %s of job %s failed", delivery.evaluation.id, delivery.evaluation.job_id)
            await self._desk.nack(delivery)

    async def _process(self, delivery: Delivery) -> int:
        """Returns the index of the last snapshot that it planned on."""
        evaluation, sources = delivery.evaluation, self._sources
        wait_index, refusals = delivery.wait_index, 0
        while refusals < PLAN_ATTEMPTS:
            async with self._columns.at_least(wait_index) as (fleet, snapshot):
                stored = snapshot.get(EVALS, evaluation.id)
                if stored is None or not stored.open:
                    return snapshot.index
                work = schedule(fleet, snapshot, evaluation.job_key, evaluation.id, sources.now_ns(), sources.new_id)
                plan = await self._columns.paced(work)
            verdict, wait_index = await self._desk.submit(replace(plan, term=self._desk.term))
            if verdict is Verdict.APPLIED:
                return plan.snapshot_index
            refusals = refusals + 1 if verdict is Verdict.REFUSED else 0
        await self._desk.give_up(delivery, f"maximum attempts reached ({PLAN_ATTEMPTS})")
        return wait_index
