"""The I/O of the agent that has been elected: it reads all records, and writes the decisions."""
