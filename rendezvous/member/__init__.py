"""The I/O that every agent does: joining, holding its lease, and updating its own records."""
