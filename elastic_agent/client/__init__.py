"""`JobClient`, and a job's records as JSON. This package does not import torch."""
