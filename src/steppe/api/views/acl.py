"""Policies, roles and tokens. Nothing here holds a secret."""

import base64
import hashlib

import msgspec

from steppe.api.views.common import Json, optional_timestamp, timestamp
from steppe.hcl.units import format_duration
from steppe.model.acl import Policy, Role, Token
from steppe.state.acl import ROLES
from steppe.state.snapshot import View


def policy_stub(_: View, policy: Policy) -> Json:
    bound = policy.binding
    return {
        "Name": policy.name,
        "Description": policy.description,
        "JobACL": bound
        and {"Namespace": bound.namespace, "JobID": bound.job_id, "Group": bound.group, "Task": bound.task},
        **_common(policy, policy.name, policy.description, policy.rules, bound),
    }


def policy_document(view: View, policy: Policy) -> Json:
    return policy_stub(view, policy) | {"Rules": policy.rules}


def role_document(_: View, role: Role) -> Json:
    return {
        "ID": role.id,
        "Name": role.name,
        "Description": role.description,
        "Policies": [{"Name": name} for name in role.policies],
        **_common(role, role.name, role.description, role.policies),
    }


def token_stub(view: View, token: Token) -> Json:
    roles = filter(None, (view.get(ROLES, role_id) for role_id in token.role_ids))
    return {
        "AccessorID": token.accessor_id,
        "Name": token.name,
        "Type": "management" if token.management else "client",
        "Policies": None if token.management else token.policies,
        "Roles": [{"ID": role.id, "Name": role.name} for role in roles] or None,
        "Global": token.is_global,
        "CreateTime": timestamp(token.create_time_ns),
        "ExpirationTime": optional_timestamp(token.expires_ns),
        **_common(token, token.name, token.management, token.policies, token.role_ids),
    }


def token_document(view: View, token: Token) -> Json:
    return token_stub(view, token) | {"ExpirationTTL": format_duration(token.ttl_ns) if token.ttl_ns else ""}


def _common(row: Policy | Role | Token, *contents: object) -> Json:
    digest = hashlib.sha256(msgspec.json.encode(contents)).digest()
    return {"Hash": base64.b64encode(digest).decode(), "CreateIndex": row.create_index, "ModifyIndex": row.modify_index}
