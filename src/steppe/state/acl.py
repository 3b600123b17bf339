"""The tables of policies, roles and tokens."""

from steppe.model.acl import Bootstrap, Policy, Role, Token
from steppe.state.schema import Index, Table

POLICIES: Table[str, Policy] = Table("acl_policies", Policy, lambda policy: policy.name)
BOUND_POLICIES: Index[str, Policy] = Index(  # By the namespace of the tasks that hold them.
    POLICIES, lambda policy: () if policy.binding is None else (policy.binding.namespace,)
)

ROLES: Table[str, Role] = Table("acl_roles", Role, lambda role: role.id)
ROLES_BY_NAME: Index[str, Role] = Index(ROLES, lambda role: (role.name,))

TOKENS: Table[str, Token] = Table("acl_tokens", Token, lambda token: token.accessor_id)
TOKENS_BY_HASH: Index[str, Token] = Index(TOKENS, lambda token: (token.secret_hash,))

BOOTSTRAP: Table[str, Bootstrap] = Table("acl_bootstrap", Bootstrap, lambda _: "")
