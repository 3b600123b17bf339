"""Pieces of jobspecs, and a web server whose health a test decides."""

import sys

PORT = 'network {\n port "http" {}\n}\n'
QUICK = 'update {\n min_healthy_time = "10ms"\n}\n'

# Answers with the status that a file holds.
_WEB = """
import http.server, os, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(open(sys.argv[1]).read()))
        self.end_headers()
http.server.HTTPServer(('127.0.0.1', int(os.environ['NOMAD_PORT_http'])), Handler).serve_forever()
"""


class Web:
    def __init__(self, folder, status=200):
        self._file = folder / "status"
        self.answer(status)
        (folder / "web.py").write_text(_WEB)
        self.script = f"exec {sys.executable} -S {folder}/web.py {self._file}"

    def answer(self, status):
        self._file.with_suffix(".new").write_text(str(status))
        self._file.with_suffix(".new").replace(self._file)


def service(*lines, name="web", port="http"):
    return "\n".join(["service {", f'name = "{name}"', f'port = "{port}"', *lines, "}\n"])


def check(*lines, kind="http"):
    path = ['path = "/"'] * (kind == "http")
    return "\n".join(["check {", f'type = "{kind}"', 'interval = "1s"', 'timeout = "20s"', *path, *lines, "}"])


def script_check(script, *lines):
    return check('command = "/bin/sh"', f'args = ["-c", "{script}"]', *lines, kind="script")
