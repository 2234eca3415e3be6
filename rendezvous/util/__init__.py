"""General helpers that import nothing else of the project."""
