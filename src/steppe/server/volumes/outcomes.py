"""Storing how far a CSI volume has come."""

from collections.abc import Callable, Iterable
from typing import Final

from steppe.model.evaluation import Trigger
from steppe.model.record import SECOND_NS, replace
from steppe.model.volume import Failure, VolumeKey
from steppe.model.volume_attachment import LETTING_GO, Attachment, Event, State, advance
from steppe.rpc.volumes import NodeVolume
from steppe.server.evals import wake_jobs
from steppe.state.allocs import save_allocs, stop_alloc
from steppe.state.tables import ALLOCS
from steppe.state.transaction import Txn
from steppe.state.volume_doubt import is_unheard
from steppe.state.volume_steps import Action, Step, next_change, restage
from steppe.state.volumes import ATTACHMENTS, CSI_VOLUMES

DOUBT_NS: Final = 30 * SECOND_NS

_EVENTS: Final = {
    Action.ATTACH: Event.ATTACHED,
    Action.STAGE: Event.STAGED,
    Action.UNSTAGE: Event.UNSTAGED,
    Action.DETACH: Event.DETACHED,
}


def settle(tx: Txn, key: VolumeKey, connected: Callable[[str], bool]) -> None:
    """Makes every move that needs no call."""
    while (link := next_change(tx, key, tx.now_ns, connected)) is not None:
        if link.state is State.FENCING:
            _stop_users(tx, link)
        _store(tx, link)


def _stop_users(tx: Txn, link: Attachment) -> None:
    """A disconnected allocation that loses its volume must not be taken back."""
    live = [alloc for mount in link.mounts if (alloc := tx.get(ALLOCS, mount.alloc_id)) and alloc.live]
    save_allocs(tx, [stop_alloc(alloc, f'alloc was fenced from volume "{link.volume_id}"') for alloc in live])
    wake_jobs(tx, (alloc.job.key for alloc in live), Trigger.ALLOC_STOP)


def _store(tx: Txn, link: Attachment) -> None:
    if link.state is State.FREE:
        tx.delete(ATTACHMENTS, link.key)
    elif link != tx.get(ATTACHMENTS, link.key):
        tx.put(ATTACHMENTS, link)


def _as_called(tx: Txn, step: Step) -> Attachment | None:
    """The step's attachment, unless it has moved on, which makes the answer a late one."""
    link = tx.get(ATTACHMENTS, step.link.key) if step.link else None
    if link and step.link and (link.create_index, link.state) == (step.link.create_index, step.link.state):
        return link
    return None


def record_success(tx: Txn, step: Step, publish_context: dict[str, str], expanded_bytes: int) -> None:
    if (link := _as_called(tx, step)) is None:
        return
    match step.action:
        case Action.PUBLISH:
            link = _with_mount(link, step.alloc_id, published=True, failure=None)
        case Action.UNPUBLISH:
            staying = tuple(mount for mount in link.mounts if mount.alloc_id != step.alloc_id)
            link = replace(link, mounts=staying, last_mounts=() if staying else link.mounts)
        case Action.NODE_EXPAND:
            link = replace(link, expanded_bytes=expanded_bytes, failure=None)
        case Action.ATTACH if link.state is not State.ATTACHING:
            link = replace(link, publish_context=publish_context, attach_again=False)
        case Action.ATTACH:
            link = advance(replace(link, publish_context=publish_context), Event.ATTACHED)
        case _:
            link = advance(link, _EVENTS[step.action])
    _store(tx, link)


def record_failure(tx: Txn, step: Step, failure: Failure, may_land_late: bool) -> None:
    if (link := _as_called(tx, step)) is None:
        return
    if step.action in (Action.PUBLISH, Action.UNPUBLISH):
        link = _with_mount(link, step.alloc_id, failure=failure)
    elif step.action is Action.ATTACH and link.state is not State.ATTACHING:
        link = replace(link, attach_again=False)  # It was only a precaution, and must not stand in the mount's way.
    else:
        link = replace(link, failure=failure)
    if step.action in (Action.STAGE, Action.PUBLISH) and link.by_controller and not failure.final:
        # As after a late detach, or one at the provider. A disk that another mount has is not in question.
        link = replace(link, attach_again=not any(mount.published for mount in link.mounts))
    _store(tx, replace(link, doubt_until_ns=tx.now_ns + DOUBT_NS) if may_land_late else link)


def _with_mount(link: Attachment, alloc_id: str, **changes: object) -> Attachment:
    return replace(link, mounts=tuple(replace(m, **changes) if m.alloc_id == alloc_id else m for m in link.mounts))


def doubt_calls(tx: Txn) -> None:
    """The last leader may have had an attach or a detach in flight for any of these."""
    called = [link for link in tx.ordered(ATTACHMENTS) if _may_be_in_a_call(link)]
    tx.put_all(ATTACHMENTS, [replace(link, doubt_until_ns=tx.now_ns + DOUBT_NS) for link in called])


def _may_be_in_a_call(link: Attachment) -> bool:
    if link.state in LETTING_GO:  # A late detach would take the disk from the node's next task.
        return link.by_controller
    return link.state is State.ATTACHING or (link.attach_again and not all(mount.published for mount in link.mounts))


def forgive(link: Attachment) -> Attachment:
    """An operator has changed something, so calls that were refused for good are made again."""
    return replace(link, failure=None, mounts=tuple(replace(mount, failure=None) for mount in link.mounts))


def take_report(tx: Txn, node_id: str, found: Iterable[NodeVolume]) -> tuple[VolumeKey, ...]:
    """Has lost mounts made again. Returns the volumes that no record puts on the node, as after its purge.

    Nothing is stored for those, or a node could write to any volume.
    """
    unknown = []
    for each in found:
        if is_unheard(tx, tx.get(CSI_VOLUMES, (each.namespace, each.volume_id)), node_id):
            continue  # Undone now, it would stay attached with no record.
        link = tx.get(ATTACHMENTS, (each.namespace, each.volume_id, node_id))
        if link is None:
            unknown.append((each.namespace, each.volume_id))
        elif each.broken and link.state is State.IN_USE and _has_published(link, each.alloc_ids):
            tx.put(ATTACHMENTS, restage(link, Event.MOUNTS_LOST))
    return tuple(unknown)


def _has_published(link: Attachment, alloc_ids: tuple[str, ...]) -> bool:
    return any(mount.published and mount.alloc_id in alloc_ids for mount in link.mounts)
