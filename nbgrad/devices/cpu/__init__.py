"""The CPU, through llvmlite and nothing else.

`host` describes this machine, and `memory` pools its buffers. `loader` turns machine code into callable functions.
`device` lays a schedule out as a table, which the native code in `runner.ll` walks with a team of `workers`.
"""
