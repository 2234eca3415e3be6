"""Lets a recoverable worker abort its round, and enter the next in the same process."""
