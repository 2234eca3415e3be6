"""`make chaos`: a real job is hit at random, and must end as if it had not been."""
