"""Where a template may read and write: its task's folder, and the folder that the allocation's tasks share."""

import os
from dataclasses import dataclass
from pathlib import Path

from steppe.client.drivers.base import Isolation
from steppe.client.hooks import TaskContext
from steppe.errors import Invalid

Place = tuple[Path, str]  # A folder that is never left, and a path in it.


@dataclass(frozen=True)
class Places:
    own: Path
    shared: Path
    isolated: bool  # Whether the task sees its own folder as the root, with the shared one at /alloc.
    reads_anywhere: bool

    @classmethod
    def of(cls, task: TaskContext) -> "Places":
        unconfined = task.owner.client.config.client.template.disable_file_sandbox
        return cls(task.folder.root, task.owner.folder.shared, task.driver.isolation is not Isolation.NONE, unconfined)

    def to_write(self, path: str) -> Place:
        """An absolute path outside both folders is taken from the task's."""
        if (place := self._inside(path) or self._inside(path.lstrip("/"))) is None:
            raise Invalid(f"template destination path escapes alloc directory: {path}")
        return place

    def to_read(self, path: str) -> Place:
        if (place := self._inside(path)) is not None:
            return place
        if self.isolated and path.startswith(("/local/", "/secrets/", "/alloc/")):
            return self.to_read(path.lstrip("/"))
        if self.reads_anywhere:
            return Path("/"), str(self.own / path)
        raise Invalid(f"template source path escapes alloc directory: {path}")

    def _inside(self, path: str) -> Place | None:
        full = Path(os.path.normpath(self.own / path))
        aliases = [(self.own / self.shared.name, self.shared)] if self.isolated else []
        for seen, root in (*aliases, (self.own, self.own), (self.shared, self.shared)):
            if full.is_relative_to(seen):
                return root, str(full.relative_to(seen))
        return None
