"""The process that watches tasks and rotates their logs, so that they outlive the agent."""
