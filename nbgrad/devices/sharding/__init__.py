"""Several devices that act as one, each holding a shard of every tensor. `runtime.distributed` runs schedules on them.

A `group` is those devices, under one of the `names`, and a tensor's buffer on it is `shards`. They exchange arrays over
a `link`: between the `threads` of this process, or between MPI's `ranks`. A `rendezvous` before each collective keeps a
rank from waiting for another that will never come, and a `watchdog` reports one that dies.
"""
