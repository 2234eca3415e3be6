"""`resilient dashboard`: an HTTP `server`, its cache of the `jobs`, and the `page`'s files."""
