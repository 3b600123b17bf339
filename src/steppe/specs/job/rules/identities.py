"""Rules for identities, and for the blocks that fetch secrets."""

import re
from collections.abc import Iterator
from typing import Final

from steppe.model.job.identity import DEFAULT_IDENTITY, Identity, Secret, Vault
from steppe.model.job.task import Task
from steppe.specs.job.rules.common import known_signal, not_negative, one_of, stays_in_allocation

_IDENTITY_NAME: Final = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_SECRET_NAME: Final = re.compile(r"[a-zA-Z0-9_]{1,128}")


def identity_problems(identity: Identity, *, check_name: bool = True) -> Iterator[str]:
    if check_name and not _IDENTITY_NAME.fullmatch(identity.name):
        yield "the name must be 1 to 128 letters, digits, dashes and underscores"
    if "" in identity.audience:
        yield "an audience cannot be empty"
    yield from not_negative(ttl=identity.ttl_ns)
    if identity.ttl_ns and identity.name == DEFAULT_IDENTITY.name:
        yield "the default identity cannot have a ttl"
    yield from one_of("change_mode", identity.change_mode, ("", "noop", "restart", "signal"))
    if identity.change_mode == "signal":
        yield from known_signal("change_signal", identity.change_signal)
    elif identity.change_signal:
        yield 'change_signal needs change_mode = "signal"'
    if identity.filepath and not identity.file:
        yield "filepath needs file = true"
    yield from stays_in_allocation("filepath", identity.filepath)


def identity_warnings(identity: Identity) -> Iterator[str]:
    if len(identity.audience) != 1:
        yield "give it exactly one audience, so that no other party accepts its token"
    if identity.ttl_ns == 0:
        yield "without a ttl its token never expires"
    if identity.ttl_ns > 0 and identity.env and identity.change_mode != "restart":
        yield 'the token in the environment is renewed only with change_mode = "restart"'


def vault_problems(vault: Vault) -> Iterator[str]:
    yield from one_of("change_mode", vault.change_mode, ("noop", "restart", "signal"))
    if vault.change_mode == "signal":
        yield from known_signal("change_signal", vault.change_signal)


def secret_problems(task: Task, secret: Secret) -> Iterator[str]:
    if not _SECRET_NAME.fullmatch(secret.name):
        yield "the name must be 1 to 128 letters, digits and underscores"
    if not secret.provider or not secret.path:
        yield "provider and path are required"
    if secret.provider == "vault" and task.vault is None:
        yield 'the provider "vault" needs a vault block'
    unused = "env" if secret.provider in ("nomad", "vault") else "config"
    if getattr(secret, unused):
        yield f'the provider "{secret.provider}" takes no {unused} block'
