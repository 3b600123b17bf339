# nginx in front of three web replicas, with its upstreams from a template. It needs Debian's package `nginx-light` and
# the raw_exec driver, and runs the same with Consul and without.
#
#   steppe job run examples/web.nomad.hcl && curl http://127.0.0.1:8080/
#   steppe job run -var release=2 examples/web.nomad.hcl                   # fails no request
#   steppe job run -var release=3 -var broken=true examples/web.nomad.hcl  # fails its check, and reverts to 2

variable "port" {
  type    = number
  default = 8080
}

variable "release" {
  type    = string
  default = "1"
}

variable "broken" {
  type    = bool
  default = false
}

locals {
  nginx = ["-p", "${NOMAD_TASK_DIR}", "-c", "nginx.conf", "-e", "stderr", "-g", "daemon off; pid nginx.pid;"]

  # Keeps nginx out of the system's folders.
  own_files = <<-CONF
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  CONF
}

job "web" {
  group "app" {
    count = 3

    # The time that the proxy has to notice that a replica has left the catalogue.
    shutdown_delay = "3s"

    update {
      max_parallel      = 1
      min_healthy_time  = "1s"
      healthy_deadline  = "15s"
      progress_deadline = "0s" # The first unhealthy replica fails the deployment.
      auto_revert       = true
    }

    migrate {
      max_parallel     = 1
      min_healthy_time = "1s"
    }

    spread {
      attribute = "${node.unique.id}"
    }

    network {
      port "http" {}
    }

    service {
      name = "web"
      port = "http"

      check {
        type     = "http"
        path     = "/health"
        interval = "1s"
        timeout  = "3s"
      }
    }

    task "app" {
      driver      = "raw_exec"
      kill_signal = "SIGQUIT"

      config {
        command = "/usr/sbin/nginx"
        args    = local.nginx
      }

      template {
        destination = "local/nginx.conf"
        data        = <<-CONF
          events {}
          http {
            ${local.own_files}
            server {
              listen {{ env "NOMAD_ADDR_http" }};
              location /health { return ${var.broken ? 500 : 200}; }
              location / {
                return ${var.broken ? 500 : 200} "release ${var.release}, replica {{ env "NOMAD_ALLOC_INDEX" }}\n";
              }
            }
          }
        CONF
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }

  group "proxy" {
    network {
      port "http" {
        static = var.port
      }
    }

    task "proxy" {
      driver      = "raw_exec"
      kill_signal = "SIGQUIT"

      config {
        command = "/usr/sbin/nginx"
        args    = local.nginx
      }

      template {
        destination   = "local/nginx.conf"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"
        data          = <<-CONF
          events {}
          http {
            ${local.own_files}
            upstream web {
              {{- range service "web" }}
              server {{ .Address }}:{{ .Port }};
              {{- else }}
              server 127.0.0.1:65535 down;
              {{- end }}
            }
            server {
              listen {{ env "NOMAD_ADDR_http" }};
              location / {
                proxy_pass http://web;
                proxy_next_upstream off; # No retries, to show that none is needed.
              }
            }
          }
        CONF
      }

      resources {
        cpu    = 50
        memory = 64
      }
    }
  }
}
