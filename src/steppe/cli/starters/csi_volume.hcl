# A volume from a CSI plugin. Make it with `steppe volume create FILE`.
# For storage that exists already, add its external_id and use `steppe volume register FILE`.
type = "csi"
id   = "data"
name = "data"

# The ID in the plugin's `csi_plugin` block; `steppe plugin status` lists them.
plugin_id = "images"

# To expand the volume, raise capacity_min and create it again.
capacity_min = "1GiB"
capacity_max = "10GiB"

# How jobs may use the volume. A job asks for it by ID, in a `volume` block.
capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}

mount_options {
  fs_type     = "ext4"
  mount_flags = ["noatime"]
}
