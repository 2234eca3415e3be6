"""`make bench`. Each module measures one table of docs/performance.md."""
