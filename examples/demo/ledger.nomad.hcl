# Two replicas, each of which adds a line to a file on its own volume whenever it starts.
job "ledger" {
  group "keeper" {
    count = 2

    update {
      max_parallel     = 2
      min_healthy_time = "1s"
    }

    volume "data" {
      type   = "host"
      source = "ledger"
      sticky = true
    }

    task "write" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-c", <<-SCRIPT
          echo "replica $NOMAD_ALLOC_INDEX started on ${node.unique.name} as $NOMAD_SHORT_ALLOC_ID" >> data/ledger
          cat data/ledger
          exec sleep 100000000
        SCRIPT
        ]
      }

      volume_mount {
        volume      = "data"
        destination = "data"
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }
  }
}
