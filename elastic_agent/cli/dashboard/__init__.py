"""`resilient dashboard`: a `server`, what it knows of the `jobs`, and the files of its `page`."""
