# A folder on one node. Make it with `steppe volume create FILE`.
type      = "host"
name      = "data"
plugin_id = "mkdir"

# The scheduler picks a node of this pool that meets the constraints, unless node_id names one.
node_pool = "default"

constraint {
  attribute = "${attr.kernel.name}"
  value     = "linux"
}

# How jobs may use the volume. A job asks for it by name, in a `volume` block.
capability {
  access_mode     = "single-node-single-writer"
  attachment_mode = "file-system"
}
