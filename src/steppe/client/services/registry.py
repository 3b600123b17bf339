"""Where services are registered. A registry is told what should be there, and catches up whenever it can."""

import asyncio
import logging
from collections.abc import Mapping
from typing import NamedTuple, Protocol

from steppe.client.link import ServerLink
from steppe.client.services.adverts import Advert
from steppe.client.waiting import Changes
from steppe.errors import SteppeError
from steppe.model.job.service import ServiceWeights
from steppe.model.record import replace
from steppe.model.service import Health, Instance, worst
from steppe.rpc.peer import Peer
from steppe.rpc.services import OFFER_SERVICES, CheckResult, Offer
from steppe.waiting import first_of

log = logging.getLogger(__name__)

RETRY_S = 1.0
MAX_OFFERS = 200
Results = Mapping[str, CheckResult]  # By the ID of the check.


class Owner(NamedTuple):
    alloc_id: str
    task: str  # Empty for the group.


class Registry(Protocol):
    def put(self, owner: Owner, adverts: tuple[Advert, ...], results: Results) -> None:
        """Replaces all of the owner's services."""

    async def caught_up(self, owner: Owner) -> None:
        """Returns once the last `put` has taken effect, or is known to be held up by an outage."""

    async def run(self) -> None: ...


class Catalogue:
    """The built-in registry."""

    def __init__(self, link: ServerLink) -> None:
        self._link, self._changes = link, Changes()
        self._wanted: dict[Owner, Offer] = {}
        self._unsent: dict[Owner, Offer] = {}

    def put(self, owner: Owner, adverts: tuple[Advert, ...], results: Results) -> None:
        offer = Offer(*owner, tuple(_instance(advert, results) for advert in adverts))
        if offer != self._wanted.pop(owner, None):
            self._unsent[owner] = offer
            self._changes.announce()
        if adverts:
            self._wanted[owner] = offer

    async def caught_up(self, owner: Owner) -> None:
        await self._changes.until(lambda: owner not in self._unsent or not self._link.connected)

    async def run(self) -> None:
        while True:
            peer = await self._link.wait_connected()
            self._unsent |= self._wanted  # The servers may have dropped them meanwhile.
            await first_of(self._keep_sending(peer), peer.closed())
            self._changes.announce()

    def offer_again(self, alloc_id: str) -> None:
        """The servers drop the services of an allocation that they have lost sight of, even on a live connection."""
        self._unsent |= {owner: replace(offer) for owner, offer in self._wanted.items() if owner.alloc_id == alloc_id}
        self._changes.announce()

    async def _keep_sending(self, peer: Peer) -> None:
        while True:
            await self._changes.until(lambda: self._unsent)
            if not await self._send(peer):
                await asyncio.sleep(RETRY_S)

    async def _send(self, peer: Peer) -> bool:
        batch = {owner: self._unsent[owner] for owner in list(self._unsent)[:MAX_OFFERS]}
        try:
            postponed = await peer.call(OFFER_SERVICES, tuple(batch.values()))
        except SteppeError as error:
            log.warning("the servers did not take this node's services, which will be sent again: %s", error)
            return False
        for owner, offer in batch.items():
            if self._unsent[owner] is offer and owner.alloc_id not in postponed:
                del self._unsent[owner]
        self._changes.announce()
        return not postponed


def _instance(advert: Advert, results: Results) -> Instance:
    service, weights = advert.service, advert.service.weights or ServiceWeights()
    health = worst(results[target.id].health or Health.CRITICAL for target in advert.targets)
    return Instance(
        name=service.name,
        port_label=service.port_label,
        address=advert.address,
        port=advert.port,
        tags=service.tags,
        meta=service.meta,
        tagged_addresses=service.tagged_addresses,
        health=health,
        weight=weights.warning if health is Health.WARNING else weights.passing,
    )
