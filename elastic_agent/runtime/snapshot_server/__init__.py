"""What becomes of a snapshot after the worker has copied it.

A `holder` serves one rank: it fetches snapshots, sends copies and has `saves` made. Under our agent
all of a seat's holders are in one `server`, a child of the agent, and the worker has a `client`.
Under another launcher the holder is in the worker.

While no workers run, another child of the agent makes the saves: `between_rounds`.

Only `saves` imports torch, and only for a job with a `checkpoint_dir`, so a server starts quickly.
"""
