"""The restart policy: what the user asked for, what went wrong, and what follows from the two.

file -> document -> loader -> model      with the forms of a value in `values`
a worker's output -> output, signatures, kernel_log -> diagnose -> a fault
a round's cause -> judge -> a ruling
"""
