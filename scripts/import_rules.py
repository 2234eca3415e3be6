"""A kind of contract for import-linter, whose own kinds can forbid a list but not allow one."""

import sys

from importlinter import Contract, ContractCheck, fields, output


class ImportsOnly(Contract):
    """A package imports only itself, what is `allowed`, and perhaps the `standard_library`."""

    source_module = fields.StringField()
    allowed = fields.SetField(subfield=fields.StringField(), default=frozenset())
    standard_library = fields.BooleanField(default=False)

    def check(self, graph, verbose):
        own = graph.find_descendants(self.source_module) | {self.source_module}
        packages = (name[:-2] for name in self.allowed if name.endswith(".*"))
        allowed = own.union(self.allowed, *map(graph.find_descendants, packages))
        if self.standard_library:
            allowed |= sys.stdlib_module_names
        others = [
            f"{importer} imports {imported}"
            for importer in sorted(own)
            for imported in sorted(graph.find_modules_directly_imported_by(importer) - allowed)
        ]
        return ContractCheck(kept=not others, metadata={"others": others})

    def render_broken_contract(self, check):
        for line in check.metadata["others"]:
            output.print_error(line)
