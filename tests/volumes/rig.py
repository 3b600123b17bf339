"""The built-in CSI plugin as a job, under Steppe or Nomad."""

import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from steppe.csi.mounts import unmount
from tests.support import needs, nomad
from tests.support.cluster import end_processes_under, job_text, until

PROGRAM = str(Path(sys.executable).with_name("steppe"))
MIB = 1 << 20
WRITER = {"AccessMode": "single-node-writer", "AttachmentMode": "file-system"}
MOUNT = 'volume_mount {\n volume = "v"\n destination = "data"\n}\n'


def need_loop_devices():
    needs.root()
    needs.program("mkfs.ext4", "e2fsprogs")


def plugin_job(folder, *flags, base="/local/csi", kind="system", role="monolith", name="images", more=""):
    arguments = json.dumps(["csi-plugin", "-dir", str(folder), "-node", "${node.unique.name}", *flags])
    return f"""job "{name}" {{
      type = "{kind}"
      {more}
      group "g" {{
        task "t" {{
          driver = "raw_exec"
          config {{
            command = "{PROGRAM}"
            args    = {arguments}
          }}
          csi_plugin {{
            id                     = "images"
            type                   = "{role}"
            mount_dir              = "/csi"
            stage_publish_base_dir = "{base}"
            health_timeout         = "2m"
          }}
          resources {{
            cpu    = 20
            memory = 256
          }}
        }}
      }}
    }}"""


def await_plugin(api, nodes, controllers=None):
    def healthy():
        plugin = api("GET", "plugin/csi/images")
        return (plugin["NodesHealthy"], plugin["ControllersHealthy"]) == (nodes, controllers or nodes)

    until("the plugin to be healthy", healthy)


def create(api, name, size_mib=16, **fields):
    spec = {"ID": name, "Name": name, "PluginID": "images", "RequestedCapabilities": [WRITER], **fields}
    spec |= {"RequestedCapacityMin": size_mib * MIB, "Parameters": {"owner": "65534:65534"}}
    return api("PUT", f"volume/csi/{name}/create", {"Volumes": [spec]})["Volumes"][0]


def volume_block(source, more=""):
    modes = 'access_mode = "single-node-writer"\n attachment_mode = "file-system"'
    return f'volume "v" {{\n type = "csi"\n source = "{source}"\n {modes}\n {more}\n}}\n'


def user_job(name, source, script, *, kind="service", group=""):
    return job_text(name, script, kind=kind, group=volume_block(source) + group, task=MOUNT)


def lose_mounts(folder):
    """As a loss of power does. Removing a mount point also ends its copies in other mount namespaces."""
    mounts = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
    for mount in sorted((mount for mount in mounts if mount.startswith(f"{folder}/")), reverse=True):
        unmount(Path(mount), lazily=True)
        with contextlib.suppress(OSError):
            os.rmdir(mount)


def confined(name, source, script, kind="batch"):
    """A job under the exec driver, since Nomad's raw_exec mounts no volumes."""
    return f"""job "{name}" {{
      type = "{kind}"
      group "g" {{
        {volume_block(source)}
        restart {{
          attempts = 0
        }}
        task "t" {{
          driver = "exec"
          config {{
            command = "/bin/busybox"
            args    = ["sh", "-c", {json.dumps(script)}]
          }}
          {MOUNT.replace('"data"', '"/data"')}
          resources {{
            cpu    = 20
            memory = 128
          }}
        }}
      }}
    }}"""


CONFINED_CLIENT = """client {
  cpu_total_compute = 4000
  memory_total_mb   = 4096
  chroot_env {
    "/bin/busybox" = "/bin/busybox"
    "/etc/passwd"  = "/etc/passwd"
  }
}
"""


@contextlib.contextmanager
def nomad_with_plugin():
    """Yields Nomad's address and its folder."""
    needs.program("busybox", "busybox-static")
    home = Path(tempfile.mkdtemp(prefix="n", dir="/tmp"))  # Short, for the sake of the plugin's socket.
    home.chmod(0o711)
    try:
        with nomad.agent(home, CONFINED_CLIENT, client=True) as (address, _), contextlib.ExitStack() as stack:
            stack.callback(end_processes_under, home)  # While Nomad lives, since its helpers are known as its children.
            api = functools.partial(nomad.call, address)
            until("Nomad's node", lambda: any(node["Status"] == "ready" for node in api("GET", "nodes")))
            # Nomad sends a container's paths even to a plugin that is in none, so they are made the real ones.
            spec = plugin_job(home / "pool", base=home / "data/client/csi/monolith/images")
            api("PUT", "jobs", {"Job": api("PUT", "jobs/parse", {"JobHCL": spec})})
            await_plugin(api, 1)
            yield address, home
    finally:
        end_processes_under(home)
        lose_mounts(home)
        shutil.rmtree(home, ignore_errors=True)
