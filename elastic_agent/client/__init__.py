"""`JobClient`, and the JSON that it makes of a job's records. It loads no torch."""
