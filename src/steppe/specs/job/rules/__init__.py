"""The rules that a job must keep. Each function yields one sentence for each that is broken."""
