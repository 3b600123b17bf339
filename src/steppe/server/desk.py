"""What a worker asks of the leader: evaluations to work on, and a verdict on each plan."""

from typing import Protocol

from steppe.model.plan import Plan
from steppe.server.applier import Applier, Verdict
from steppe.server.broker import Broker, Delivery
from steppe.server.evals import fail_eval
from steppe.server.store import Store


class Desk(Protocol):
    @property
    def term(self) -> int: ...

    async def dequeue(self) -> Delivery: ...

    async def submit(self, plan: Plan) -> tuple[Verdict, int]:
        """Returns also the index to wait for before another try."""

    async def give_up(self, delivery: Delivery, cause: str) -> None: ...

    async def ack(self, delivery: Delivery, snapshot_index: int) -> None: ...

    async def nack(self, delivery: Delivery) -> None: ...


class LeaderDesk:
    """The broker and the applier of one term."""

    def __init__(self, store: Store) -> None:
        self._store, self.term = store, store.term
        self.broker, self.applier = Broker(store.applied, store.sources), Applier(store)

    async def dequeue(self) -> Delivery:
        return await self.broker.dequeue()

    async def submit(self, plan: Plan) -> tuple[Verdict, int]:
        return await self.applier.apply(plan), self._store.applied.index

    async def give_up(self, delivery: Delivery, cause: str) -> None:
        async with self._store.transaction() as tx:
            fail_eval(tx, delivery.evaluation.id, cause)

    async def ack(self, delivery: Delivery, snapshot_index: int) -> None:
        self.broker.ack(delivery, snapshot_index)

    async def nack(self, delivery: Delivery) -> None:
        self.broker.nack(delivery)
