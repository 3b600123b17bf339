"""HTTP routes, and Nomad's JSON views of the records."""
