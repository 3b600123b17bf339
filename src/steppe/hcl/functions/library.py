"""All functions by name. Their modules load on the first call, because most files make none."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from steppe.hcl.functions.signature import Function


class Functions(Mapping[str, Function]):
    """File functions work from `base_dir`, and are refused without one."""

    def __init__(self, base_dir: Path | None) -> None:
        self._base_dir = base_dir

    @functools.cached_property
    def _all(self) -> dict[str, Function]:
        from steppe.hcl.functions import arithmetic, collections, crypto, dates, encoding, files, networks, printf, text

        modules = (arithmetic, collections, crypto, dates, encoding, networks, printf, text)
        pure = {name: function for module in modules for name, function in module.FUNCTIONS.items()}
        return pure | files.file_functions(self._base_dir)

    def __getitem__(self, name: str) -> Function:
        return self._all[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
