"""Runs one schedule on several devices at once, each on its own shard of the data (SPMD).

An *exchange* is a step of the schedule at which the devices communicate. `executable` cuts each device's script at the
exchanges, a `job` runs the segments between them, and `collectives` carries out each exchange.
"""
