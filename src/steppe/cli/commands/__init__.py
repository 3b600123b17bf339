"""One module for each family of commands. `steppe.cli.catalog` lists them."""
