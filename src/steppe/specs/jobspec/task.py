"""The `task` block."""

from steppe.errors import Invalid
from steppe.hcl.schema import Field, FreeBlock, Json, Nested, Schema
from steppe.hcl.source import quoted
from steppe.specs.jobspec.kinds import (
    DURATION,
    FLAG,
    MAP_BLOCK,
    MAP_IN_EITHER_FORM,
    MAYBE_DURATION,
    MAYBE_FLAG,
    MAYBE_NUMBER,
    MAYBE_TEXT,
    TEXT,
    TEXTS,
    many,
)
from steppe.specs.jobspec.placement import RESOURCES, RULES
from steppe.specs.jobspec.service import SERVICE
from steppe.specs.jobspec.task_parts import IDENTITY, LOGS, VOLUME_MOUNT

_FIVE_SECONDS_NS = 5 * 10**9
_SCALING_TYPES = {"cpu": "vertical_cpu", "mem": "vertical_mem"}

RESTART = Schema(
    {
        "attempts": MAYBE_NUMBER,
        "interval": MAYBE_DURATION,
        "delay": MAYBE_DURATION,
        "mode": MAYBE_TEXT,
        "render_templates": MAYBE_FLAG,
    }
)
CONSUL = Schema({"namespace": TEXT, "cluster": TEXT, "partition": TEXT})
VAULT = Schema(
    {
        "policies": TEXTS,
        "role": TEXT,
        "namespace": MAYBE_TEXT,
        "cluster": TEXT,
        "env": MAYBE_FLAG(default=True),
        "disable_file": MAYBE_FLAG(default=False),
        "change_mode": MAYBE_TEXT(default="restart"),
        "change_signal": MAYBE_TEXT,
        "allow_token_expiration": MAYBE_FLAG,
    }
)
SECRET = Schema({"provider": TEXT, "path": TEXT, "config": FreeBlock(), "env": MAP_BLOCK}, label="Name")

SCALING_FIELDS: dict[str, Field] = {
    "min": MAYBE_NUMBER,
    "max": MAYBE_NUMBER,
    "enabled": MAYBE_FLAG,
    "policy": FreeBlock(),
}
SCALING_FIXED = {"ID": "", "Namespace": "", "Target": None, "CreateIndex": 0, "ModifyIndex": 0}


def settle_scaling_type(policy: Json, kind: str) -> None:
    if policy["Type"] not in ("", kind):
        raise Invalid(f'its type can only be "{kind}"')
    policy["Type"] = kind


def _name_scaling_type(policy: Json) -> None:
    resource = policy.pop("Resource")
    if resource not in _SCALING_TYPES:
        raise Invalid(f'the label must be "cpu" or "mem", not {quoted(resource)}')
    settle_scaling_type(policy, _SCALING_TYPES[resource])


_SCALING = Schema({**SCALING_FIELDS, "type": TEXT}, label="Resource", fixed=SCALING_FIXED, finish=_name_scaling_type)
_ARTIFACT = Schema(
    {
        "source": MAYBE_TEXT("GetterSource"),
        "destination": MAYBE_TEXT("RelativeDest"),
        "mode": MAYBE_TEXT("GetterMode"),
        "insecure": MAYBE_FLAG("GetterInsecure"),
        "chown": FLAG,
        "options": MAP_BLOCK._replace(name="GetterOptions"),
        "headers": MAP_BLOCK._replace(name="GetterHeaders"),
    }
)
_CHANGE_SCRIPT = Schema(
    {
        "command": MAYBE_TEXT(default=""),
        "args": TEXTS(default=[]),
        "timeout": MAYBE_DURATION(default=_FIVE_SECONDS_NS),
        "fail_on_error": MAYBE_FLAG(default=False),
        "run_on_first_render": MAYBE_FLAG(omitted_when_unset=True),
    }
)
_TEMPLATE = Schema(
    {
        "source": MAYBE_TEXT("SourcePath"),
        "destination": MAYBE_TEXT("DestPath"),
        "data": MAYBE_TEXT("EmbeddedTmpl"),
        "change_mode": MAYBE_TEXT(default="restart"),
        "change_script": Nested(_CHANGE_SCRIPT),
        "change_signal": MAYBE_TEXT,
        "once": MAYBE_FLAG,
        "splay": MAYBE_DURATION(default=_FIVE_SECONDS_NS),
        "perms": MAYBE_TEXT(default="0644"),
        "uid": MAYBE_NUMBER,
        "gid": MAYBE_NUMBER,
        "left_delimiter": MAYBE_TEXT("LeftDelim"),
        "right_delimiter": MAYBE_TEXT("RightDelim"),
        "env": MAYBE_FLAG("Envvars"),
        "vault_grace": MAYBE_DURATION,
        "wait": Nested(Schema({"min": MAYBE_DURATION, "max": MAYBE_DURATION})),
        "error_on_missing_key": MAYBE_FLAG("ErrMissingKey", default=False),
    }
)
_CSI_PLUGIN = Schema(
    {"id": TEXT("ID"), "type": TEXT, "mount_dir": TEXT, "stage_publish_base_dir": TEXT, "health_timeout": DURATION}
)
_SCHEDULE = Schema({"cron": Nested(Schema({"start": TEXT, "end": TEXT, "timezone": TEXT}))})


def _pick_default_identity(task: Json) -> None:
    identities = task["Identities"] or []
    defaults = [identity for identity in identities if identity["Name"] in ("", "default")]
    if len(defaults) > 1:
        raise Invalid("it has more than one identity block without a name")
    task["Identity"] = defaults[0] if defaults else None
    if defaults:
        identities.remove(defaults[0])


TASK = Schema(
    {
        "driver": TEXT,
        "user": TEXT,
        "kind": TEXT,
        "leader": FLAG,
        "kill_timeout": MAYBE_DURATION,
        "kill_signal": TEXT,
        "shutdown_delay": DURATION,
        "config": FreeBlock(),
        "env": MAP_IN_EITHER_FORM,
        "meta": MAP_IN_EITHER_FORM,
        **RULES,
        "action": many(Schema({"command": TEXT(required=True), "args": TEXTS}, label="Name"), "Actions"),
        "artifact": many(_ARTIFACT, "Artifacts"),
        "consul": Nested(CONSUL),
        "csi_plugin": Nested(_CSI_PLUGIN, "CSIPluginConfig", omitted_when_unset=True),
        "dispatch_payload": Nested(Schema({"file": TEXT})),
        "identity": many(IDENTITY, "Identities"),
        "lifecycle": Nested(Schema({"hook": TEXT, "sidecar": FLAG})),
        "logs": Nested(LOGS, "LogConfig"),
        "resources": Nested(RESOURCES),
        "restart": Nested(RESTART, "RestartPolicy"),
        "scaling": many(_SCALING, "ScalingPolicies"),
        "schedule": Nested(_SCHEDULE),
        "secret": many(SECRET, "Secrets"),
        "service": many(SERVICE, "Services"),
        "template": many(_TEMPLATE, "Templates"),
        "vault": Nested(VAULT),
        "volume_mount": many(VOLUME_MOUNT, "VolumeMounts"),
    },
    label="Name",
    finish=_pick_default_identity,
)
