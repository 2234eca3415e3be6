"""What an agent tells people and their programs: its log, the job's events and the final report."""
