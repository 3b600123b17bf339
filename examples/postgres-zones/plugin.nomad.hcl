# The built-in CSI plugin, on every node. Each datacenter is a zone whose nodes share the folder FOLDER/ZONE.
#
#   steppe job run -var folder=/mnt/shared examples/postgres-zones/plugin.nomad.hcl

variable "folder" {
  type = string
}

variable "steppe" {
  type    = string
  default = "steppe"
}

job "images" {
  type = "system"

  group "plugin" {
    task "plugin" {
      driver = "raw_exec"

      config {
        command = var.steppe
        args = [
          "csi-plugin",
          "-dir", "${var.folder}/${node.datacenter}",
          "-zone", "${node.datacenter}",
          "-node", "${node.unique.name}",
        ]
      }

      csi_plugin {
        id   = "images"
        type = "monolith"
      }

      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}
