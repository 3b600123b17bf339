"""The versions that this program reports."""

VERSION = "0.1.0"

# The Nomad release whose jobspecs, API and CLI Steppe follows.
NOMAD_VERSION = "1.11.3"
