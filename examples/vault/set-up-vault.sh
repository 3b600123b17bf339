#!/bin/sh
# Lets each job log in to Vault and read secret/JOB. Needs VAULT_ADDR, VAULT_TOKEN and NOMAD_ADDR.
set -eu

vault auth enable -path jwt-nomad jwt
vault write auth/jwt-nomad/config jwks_url="$NOMAD_ADDR/.well-known/jwks.json" default_role=workloads

vault write auth/jwt-nomad/role/workloads - <<ROLE
{
  "role_type": "jwt",
  "bound_audiences": ["vault.io"],
  "bound_claims": {"nomad_namespace": "default"},
  "user_claim": "nomad_job_id",
  "token_policies": ["workloads"],
  "token_period": "30m"
}
ROLE

accessor=$(vault read -field=accessor sys/auth/jwt-nomad)
vault policy write workloads - <<POLICY
path "secret/data/{{identity.entity.aliases.$accessor.name}}" {
  capabilities = ["read"]
}
POLICY
