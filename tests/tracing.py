"""Counts the work that tensors cause: compilations and live objects."""

import gc

from nbgrad.tensor.history import History
from nbgrad.tensor.value import Value


class Programs(list):
    """An observer of launches, which lists the distinct programs that ran."""

    def __call__(self, launched):
        if launched.plan.executable not in self:
            self.append(launched.plan.executable)


def live_records():
    """How many values and histories exist."""
    return sum(type(thing) in (Value, History) for thing in gc.get_objects())
