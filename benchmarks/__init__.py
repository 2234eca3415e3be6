"""`make bench`. Each module measures one table of docs/explanation/performance.md."""
