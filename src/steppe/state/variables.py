"""The tables of variables and of the keyring."""

from steppe.model.keys import RingKey
from steppe.model.variable import Variable, VariableKey
from steppe.state.schema import Index, Table

KEYS: Table[str, RingKey] = Table("keyring", RingKey, lambda key: key.id)

VARIABLES: Table[VariableKey, Variable] = Table("variables", Variable, lambda variable: variable.key)
VARIABLES_BY_NAMESPACE: Index[str, Variable] = Index(VARIABLES, lambda variable: (variable.namespace,))
# By namespace and the first name of the path.
VARIABLES_BY_FOLDER: Index[tuple[str, str], Variable] = Index(
    VARIABLES, lambda variable: ((variable.namespace, variable.path.partition("/")[0]),)
)
LOCKED_VARIABLES: Index[VariableKey, Variable] = Index(
    VARIABLES, lambda variable: (variable.key,) if variable.lock else ()
)
