"""A task's `identity` blocks: their tokens in its environment and its files, and their renewal."""

import asyncio
import random
import time

import jwt

from steppe.client.credentials.files import write_token
from steppe.client.hooks import TaskContext, TaskHook
from steppe.client.reactions import ReactingExtension, ReactingHook, Reaction
from steppe.client.stores.needs import read_file
from steppe.errors import PermissionDenied, SteppeError, Unavailable
from steppe.model.job.identity import DEFAULT_IDENTITY, Identity
from steppe.model.record import SECOND_NS
from steppe.model.workload import VAULT_IDENTITY
from steppe.rpc.identities import SIGN, Signed, Signing

RETRY_S = 2.0
SIGN_TIMEOUT_S = 10.0


def exposed_identities(task: TaskContext) -> list[Identity]:
    identities = [task.task.identity, *task.task.identities]
    usual = task.owner.client.config.vault.default_identity
    if task.task.vault is not None and usual is not None and all(each.name != VAULT_IDENTITY for each in identities):
        identities.append(Identity(name=VAULT_IDENTITY, env=usual.env, file=usual.file, ttl_ns=usual.ttl_ns))
    return [identity for identity in identities if identity.env or identity.file]


async def sign(task: TaskContext, name: str) -> Signed:
    """Waits for the servers as long as it takes."""
    while True:
        try:
            request = Signing(task.owner.alloc.id, task.name, name)
            return await task.owner.client.link.call(SIGN, request, SIGN_TIMEOUT_S)
        except (Unavailable, PermissionDenied) as error:  # A node that was lost is refused until it is told to stop.
            task.waiting_for(f"the servers to sign its identity: {error}")
            await asyncio.sleep(RETRY_S)


class Identities(ReactingExtension):
    name = "identities"

    def task_hook(self, task: TaskContext) -> TaskHook | None:
        return _IdentityHook(self, task) if exposed_identities(task) else None


class _IdentityHook(ReactingHook):
    def __init__(self, extension: Identities, task: TaskContext) -> None:
        super().__init__(extension, task)
        self._identities = exposed_identities(task)
        self._due_s: dict[str, float] = {}  # On the wall clock, by the name of an identity that the task has.

    async def provide(self) -> None:
        for identity in self._identities:
            if identity.name not in self._due_s and not self._take_up(identity):
                self._install(identity, await sign(self.task, _name_of(identity)))

    async def maintain(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for identity in self._identities:
                tasks.create_task(self._keep_fresh(identity))

    def _take_up(self, identity: Identity) -> bool:
        """After the agent's restart, a task keeps the token that it has, and needs no server."""
        if not self.task.is_done(f"identity {identity.name}"):
            return False
        try:
            token = (read_file(self.task.folder.root, _path_of(identity)) or b"").decode() if identity.file else ""
            expires_s = float(jwt.decode(token, options={"verify_signature": False}).get("exp", 0))
        except (SteppeError, jwt.PyJWTError, ValueError, TypeError):
            if self.task.handle is not None:
                self._due_s[identity.name] = 0
            return self.task.handle is not None
        self._set_variable(identity, token)
        self._due_s[identity.name] = expires_s - identity.ttl_ns / SECOND_NS / 2 if expires_s else float("inf")
        return True

    async def _keep_fresh(self, identity: Identity) -> None:
        while (due_s := self._due_s[identity.name]) != float("inf"):
            # The bound holds even if the clock was set back.
            await asyncio.sleep(min(due_s - time.time(), identity.ttl_ns / SECOND_NS / 2 or float("inf")))
            signed = await sign(self.task, _name_of(identity))
            try:
                self._install(identity, signed)
            except (SteppeError, OSError) as error:
                self.task.waiting_for(f"its new identity to be written: {error}")
                await asyncio.sleep(RETRY_S)
                continue
            if identity.ttl_ns:
                reason = f"Identity[{identity.name}]: new token acquired"
                self.owe(Reaction(identity.change_mode, reason, identity.change_signal))

    def _install(self, identity: Identity, signed: Signed) -> None:
        if identity.file:
            write_token(self.task, _path_of(identity), signed.token)
        self._set_variable(identity, signed.token)
        lasts_s = max(signed.ttl_ns / SECOND_NS * random.uniform(0.45, 0.5), 0.5)
        self._due_s[identity.name] = time.time() + lasts_s if signed.ttl_ns else float("inf")
        self.task.mark_done(f"identity {identity.name}")

    def _set_variable(self, identity: Identity, token: str) -> None:
        if identity.env:
            name = "NOMAD_TOKEN" if _name_of(identity) == DEFAULT_IDENTITY.name else f"NOMAD_TOKEN_{identity.name}"
            self.task.extra_env[f"identity {identity.name}"] = {name: token}


def _name_of(identity: Identity) -> str:
    return identity.name or DEFAULT_IDENTITY.name


def _path_of(identity: Identity) -> str:
    default = _name_of(identity) == DEFAULT_IDENTITY.name
    return identity.filepath or ("secrets/nomad_token" if default else f"secrets/nomad_{identity.name}.jwt")
