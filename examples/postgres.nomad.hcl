# PostgreSQL from Debian's package `postgresql`, confined by the exec driver, on a volume that stays with it.
# It needs a client that runs as root. The first start makes a password and keeps it in the volume.
#
#   steppe job run examples/postgres.nomad.hcl
#   steppe alloc exec -job postgres cat /data/password
#   steppe job action -job postgres -group db -task postgres psql

job "postgres" {
  group "db" {
    network {
      port "db" {}
    }

    volume "data" {
      type      = "host"
      source    = "postgres"
      per_alloc = true

      create {
        plugin_id = "mkdir"
      }
    }

    task "postgres" {
      driver       = "exec"
      kill_signal  = "SIGINT" # A fast, clean shutdown.
      kill_timeout = "30s"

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
          exec postgres -D /data/pg -h "$NOMAD_IP_db" -p "$NOMAD_PORT_db" -k /secrets
        SCRIPT
        ]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      action "psql" {
        command = "/bin/sh"
        args    = ["-c", "exec psql -h /secrets -p $NOMAD_PORT_db -U postgres"]
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
