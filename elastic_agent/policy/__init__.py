"""The restart policy: the file, and what its rules make of a round's cause.

`loader` reads a file through `decoding` and `document` into the `model`, whose `fields` accept the
forms in `values`. `policy` applies the model to a cause.
"""
