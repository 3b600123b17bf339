"""One process of an allocation."""

from typing import Any

from msgspec import field

from steppe.model.job.block import Block
from steppe.model.job.files import Artifact, DispatchPayload, Template
from steppe.model.job.identity import DEFAULT_IDENTITY, Consul, Identity, Secret, Vault
from steppe.model.job.placement import Affinity, Constraint
from steppe.model.job.policies import RestartPolicy, ScalingPolicy
from steppe.model.job.resources import Resources
from steppe.model.job.service import Service
from steppe.model.job.volumes import CSIPluginConfig, VolumeMount
from steppe.model.record import SECOND_NS


class Lifecycle(Block, frozen=True):
    """`hook` is prestart, poststart or poststop."""

    hook: str = ""
    sidecar: bool = False


class LogConfig(Block, frozen=True):
    max_files: int = 10
    max_file_size_mb: int = 10
    disabled: bool = False


class Action(Block, frozen=True):
    name: str = ""
    command: str = ""
    args: tuple[str, ...] = ()


class Task(Block, frozen=True):
    """`restart_policy` is complete: the group's is merged in. `identities` holds those with a name of their own."""

    name: str = ""
    driver: str = ""
    user: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    meta: dict[str, str] = field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    affinities: tuple[Affinity, ...] = ()
    resources: Resources = Resources()
    restart_policy: RestartPolicy = RestartPolicy()
    lifecycle: Lifecycle | None = None
    leader: bool = False
    kill_timeout_ns: int = 5 * SECOND_NS
    kill_signal: str = ""
    shutdown_delay_ns: int = 0
    log_config: LogConfig = LogConfig()
    artifacts: tuple[Artifact, ...] = ()
    templates: tuple[Template, ...] = ()
    dispatch_payload: DispatchPayload | None = None
    volume_mounts: tuple[VolumeMount, ...] = ()
    csi_plugin_config: CSIPluginConfig | None = None
    services: tuple[Service, ...] = ()
    identity: Identity = DEFAULT_IDENTITY
    identities: tuple[Identity, ...] = ()
    vault: Vault | None = None
    consul: Consul | None = None
    secrets: tuple[Secret, ...] = ()
    actions: tuple[Action, ...] = ()
    scaling_policies: tuple[ScalingPolicy, ...] = ()
    schedule: dict[str, Any] | None = None
    kind: str = ""
