"""The hooks that matter only under a driver with a root and a network of its own."""

import functools
import http.server
import shutil
import threading

from tests.client.rig import NO_RETRIES, job, kinds
from tests.support import needs


async def test_an_isolated_task_gets_its_artifact_its_folders_and_an_empty_network(bare, tmp_path_factory):
    needs.root()
    needs.program("runc", "runc")
    site = tmp_path_factory.mktemp("site")
    shutil.copy(needs.program("busybox", "busybox-static"), site / "busybox")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    script = "cd $NOMAD_TASK_DIR; pwd; ./busybox ls /sys/class/net; echo x > /secrets/a && echo y > /alloc/data/b"
    await bare.start_server()
    await bare.start_client(options={"driver.allowlist": "exec"})
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.02,)).start()
        spec = f"""task "t" {{
          driver = "exec"
          artifact {{
            source = "http://127.0.0.1:{web.server_port}/${{NOMAD_JOB_ID}}"
          }}
          config {{
            command = "busybox"
            args    = ["sh", "-c", "{script}"]
          }}
        }}"""
        try:
            for name in ("busybox", "missing"):
                await bare.submit(job(NO_RETRIES, 'network {\n mode = "none"\n}', spec, kind="batch", name=name))
            alloc, unlucky = [await bare.newest(lambda alloc: alloc.ended, name) for name in ("busybox", "missing")]
        finally:
            web.shutdown()
    assert (alloc.status, bare.output(alloc)) == ("complete", "/local\nlo\n"), alloc.tasks
    assert (bare.folder(alloc) / "alloc/data/b").read_text() == "y\n"
    assert kinds(unlucky)[-3:] == ["Downloading Artifacts", "Failed Artifact Download", "Not Restarting"]
