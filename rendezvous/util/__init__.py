"""Helpers that know nothing of gangs."""
