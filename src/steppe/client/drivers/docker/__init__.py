"""`docker` and `podman`, through the Docker Engine API."""
