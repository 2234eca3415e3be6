"""Queries to a running agent for its workers' stacks and output: both ends, and the parsing."""
