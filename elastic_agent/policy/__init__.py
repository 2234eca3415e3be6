"""The restart policy: its file, and the decision that its rules give for a round's cause.

`loader` parses a file with `document` and validates it against `model`, whose `fields` accept the
forms in `values`. `rules` applies the policy to a cause.
"""
