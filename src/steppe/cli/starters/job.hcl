# An example service. It needs nothing but a shell, so it runs on `steppe agent -dev`:
#
#   steppe job plan example.nomad.hcl
#   steppe job run example.nomad.hcl
#   steppe alloc logs -job example

# Set this with `-var greeting=...`, a `-var-file`, or NOMAD_VAR_greeting.
variable "greeting" {
  type    = string
  default = "Hello"
}

job "example" {
  # A service is kept running. A "batch" job runs to its end, and a "system" job runs on every node.
  type = "service"

  # The tasks of a group run together on one node.
  group "greeter" {
    # Each of these copies is a replica, and NOMAD_ALLOC_INDEX tells them apart.
    count = 2

    # A new version replaces one replica at a time, and is undone if it does not stay up.
    update {
      max_parallel     = 1
      min_healthy_time = "2s"
      auto_revert      = true
    }

    # Each replica gets a free port, which its tasks find in NOMAD_PORT_http.
    network {
      port "http" {}
    }

    task "greet" {
      # raw_exec does not isolate the task, so only -dev allows it by default. See also "exec" and "docker".
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-c", <<-EOF
          trap exit INT TERM
          while echo "$GREETING from replica $NOMAD_ALLOC_INDEX"; do sleep 5 & wait; done
        EOF
        ]
      }

      env {
        GREETING = var.greeting
      }

      # What the scheduler sets aside for the task, in MHz and MB.
      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
