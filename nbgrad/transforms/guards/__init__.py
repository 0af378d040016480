"""Guards: tests that the Python state which a function read is still as it was, so that it would do the same again.

`jit` and users' rules both cache what a function did, and both use these to know when that has gone stale.

- `watcher` runs the function under Python's tracing hook, and is told of each line before that line runs.
- `bytecode` says what a line may read, mostly as access paths, and `paths` follows those.
- `snapshot` holds the objects that have been reached from the function and its arguments, and writes a guard for each.
- `objects` says what can be read from each kind of object, and which kinds hide their state.
- `check` compiles the guards into one function.

A function can reach an attribute only by naming it, so what it never names is not guarded, and costs nothing.
"""

from nbgrad.transforms.guards.check import Guards
from nbgrad.transforms.guards.watcher import Watcher

__all__ = ["Guards", "Watcher"]
