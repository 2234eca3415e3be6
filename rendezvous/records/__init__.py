"""Everything that is stored in etcd, as validated JSON.

Readers ignore unknown fields and skip events that they cannot read. So a field with a default, or
a type of event, can be added without changing `base.FORMAT`. A renamed field keeps its stored name
as an alias. Any other change needs a migration, tested in `tests/compatibility`.
"""
