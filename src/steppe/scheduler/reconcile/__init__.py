"""Works out what must change in a job, from its stored slots and one table."""
