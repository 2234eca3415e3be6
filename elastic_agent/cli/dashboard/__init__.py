"""`resilient dashboard`: a `server`, its `metrics`, and the three files of its page."""
