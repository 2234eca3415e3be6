"""Why a worker ended, and whether its node is fit.

`diagnose` makes a fault of a worker's `output`, the `signatures` of known errors and the
`kernel_log`. `node_check` is the agent's way in, and runs the policy's health check too.
"""
