"""The I/O of the arbiter, the elected leader, which reads all records and writes the decisions."""
