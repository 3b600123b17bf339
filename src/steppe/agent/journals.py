"""Where a server keeps its state."""

from pathlib import Path

from steppe.journal.base import Journal
from steppe.journal.memory import MemoryJournal
from steppe.journal.sqlite import SqliteJournal
from steppe.specs.agent_config import AgentConfig


def journal_for(config: AgentConfig, dev: bool) -> Journal:
    if (etcd := config.server.etcd) is not None:
        # gRPC takes time and memory to load, and one server has no need of it.
        from steppe.journal.etcd.client import Settings
        from steppe.journal.etcd.journal import EtcdJournal

        settings = Settings(etcd.endpoints, etcd.ca_file, etcd.cert_file, etcd.key_file, etcd.username, etcd.password)
        return EtcdJournal(settings, etcd.prefix)
    if dev:
        return MemoryJournal()
    return SqliteJournal(Path(config.server.data_dir or Path(config.data_dir, "server"), "state.db"))
