# Three PostgreSQL instances, one in each zone, each on a volume that the job makes where the instance lands.
# It needs plugin.nomad.hcl, and Debian's package `postgresql` on every node. docs/storage.md walks through it.
#
#   steppe job run examples/postgres-zones/postgres.nomad.hcl
#   steppe alloc exec -job pg psql

job "pg" {
  group "db" {
    count = 3

    constraint {
      distinct_property = "${node.datacenter}"
    }

    volume "data" {
      type            = "csi"
      source          = "pg"
      per_alloc       = true
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
      owner           = "65534:65534" # nobody, as whom the exec driver runs tasks

      create {
        plugin_id    = "images"
        capacity_min = "1GiB"
      }
    }

    network {
      port "db" {}
    }

    task "postgres" {
      driver       = "exec"
      kill_signal  = "SIGINT" # A fast, clean shutdown.
      kill_timeout = "30s"

      env {
        PGHOST = "/secrets"
        PGPORT = "${NOMAD_PORT_db}"
        PGUSER = "postgres"
      }

      config {
        command = "/bin/sh"
        args = ["-ec", <<-SCRIPT
          PATH=$(ls -d /usr/lib/postgresql/*/bin | sort -V | tail -n 1):$PATH
          if [ ! -d /data/pg ]; then
            umask 077
            head -c 18 /dev/urandom | base64 > /data/password
            rm -rf /data/new
            initdb -D /data/new -U postgres -E UTF8 --locale=C --auth-host=scram-sha-256 --auth-local=trust \
              --pwfile=/data/password
            echo "host all all all scram-sha-256" >> /data/new/pg_hba.conf
            mv /data/new /data/pg
          fi
          # The volume has one writer, so a lock file can only be that of a server that died.
          rm -f /data/pg/postmaster.pid
          exec postgres -D /data/pg -h "$NOMAD_IP_db" -k /secrets
        SCRIPT
        ]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
