# Store this with `steppe var put @FILE`. The tasks of a job can read what is under nomad/jobs/ITS-ID.
path = "nomad/jobs/example"

# The values are encrypted when stored. This file is not, so keep it out of version control.
items {
  user     = "app"
  password = "change me"
}
