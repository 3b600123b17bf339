"""What a check of a host or a cluster found."""

from enum import StrEnum

from steppe.model.record import Record


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"  # Something is unavailable or waits, and that may be intended.
    FAILURE = "failure"  # Something will not work until a person acts.


class Finding(Record, frozen=True):
    check: str
    severity: Severity
    text: str
    remedy: str = ""

    def document(self) -> dict[str, str]:
        return {"Check": self.check, "Severity": self.severity, "Text": self.text, "Remedy": self.remedy}
