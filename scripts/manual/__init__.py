"""Builds the manual: the generated parts of its reference pages, and the site."""
