# Reads a password from Vault, and takes up each new one without a restart. README.md sets Vault up.
job "rotating-secret" {
  group "app" {
    task "app" {
      driver = "raw_exec"

      vault {}

      template {
        destination   = "secrets/password"
        data          = "{{ with secret \"secret/data/rotating-secret\" }}{{ .Data.data.password }}{{ end }}"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "1s"
      }

      config {
        command = "/bin/sh"
        args = ["-c", <<-SCRIPT
          load() { echo "using a password of $(wc -c < "$NOMAD_SECRETS_DIR/password") characters"; }
          trap load HUP
          load
          while :; do sleep 1; done
        SCRIPT
        ]
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }
  }
}
