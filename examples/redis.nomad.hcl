# Redis from Debian's package `redis-server`, confined by the exec driver, on a volume that stays with it.
# It needs a client that runs as root. The first start makes a password and keeps it in the volume.
#
#   steppe job run examples/redis.nomad.hcl
#   steppe alloc exec -job redis cat /data/password
#   steppe job action -job redis -group db -task redis cli

job "redis" {
  group "db" {
    network {
      port "db" {}
    }

    volume "data" {
      type      = "host"
      source    = "redis"
      per_alloc = true

      create {
        plugin_id = "mkdir"
      }
    }

    task "redis" {
      driver       = "exec"
      kill_signal  = "SIGTERM"
      kill_timeout = "30s"

      config {
        command = "/bin/sh"
        args = ["-ec", <<-SCRIPT
          umask 077
          [ -s /data/password ] || head -c 18 /dev/urandom | base64 > /data/password
          echo "requirepass $(cat /data/password)" > /secrets/redis.conf
          exec redis-server /secrets/redis.conf --bind "$NOMAD_IP_db" --port "$NOMAD_PORT_db" \
            --dir /data --appendonly yes
        SCRIPT
        ]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      action "cli" {
        command = "/bin/sh"
        args    = ["-c", "REDISCLI_AUTH=$(cat /data/password) exec redis-cli -h $NOMAD_IP_db -p $NOMAD_PORT_db"]
      }

      resources {
        cpu    = 200
        memory = 128
      }
    }
  }
}
