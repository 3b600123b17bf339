# Make this pool with `steppe node pool apply FILE`. Clients and jobs join it with `node_pool = "example"`.
node_pool "example" {
  description = "Nodes for trying things out"

  meta {
    owner = "platform"
  }

  # These override the cluster's settings for jobs in the pool.
  scheduler_config {
    scheduler_algorithm = "spread"
  }
}
