"""Tables, indexes, snapshots, transactions and invariants. No I/O and no clock."""
