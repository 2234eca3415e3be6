"""Everything that is stored, as validated JSON.

Readers ignore fields that they do not know, so a field with a default can be added without
changing `FORMAT`. So can a type of event, as an event that cannot be read is passed over. Any other
change needs a new format, and a migration from this one.
"""
