"""The routes, one module for each noun. Each module's `ROUTES` joins the table."""
