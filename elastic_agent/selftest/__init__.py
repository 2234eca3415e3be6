"""A real job on this machine, and faults for it: `resilient selftest`, and the demo.

trials       hits the job with each fault, and measures what that costs
training     the script that its workers run
local_job    agents as processes, with names for nodes
local_etcd   their etcd
"""
