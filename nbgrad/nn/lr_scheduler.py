"""Learning rates that change as training goes, under PyTorch's names.

Each is a formula of a step count that is itself a tensor, so `step()` works inside a jitted function or outside. As in
PyTorch, a step scales the rate that it finds, so schedulers multiply, and a rate that is set by hand is followed.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from nbgrad.nn.optim import LAMB, LARS
from nbgrad.nn.optimizer import Optimizer, OptimizerGroup
from nbgrad.nn.state import Version
from nbgrad.tensor import Tensor, dtypes
from nbgrad.tensor.atomic import atomically

__all__ = ["CosineAnnealingLR", "LRScheduler", "LinearLR", "OneCycleLR", "SequentialLR", "StepLR"]


def _check_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be more than 0, not {value}")


def _cosine(start: Tensor | float, end: Tensor | float, progress: Tensor) -> Tensor:
    """From `start` to `end` along half a wave. Squares keep a rate near either end exact, where 1 + cos would not."""
    return start * ((1 - progress) * (math.pi / 2)).sin().square() + end * (progress * (math.pi / 2)).sin().square()


def _rescaled(lr: Tensor, before: Tensor, after: Tensor, floor: float = 0.0) -> Tensor:
    """`lr`, once a formula has gone from `before` to `after`. What is scaled is the height above `floor`.

    A rate that nothing else has changed gets the formula's own value, so that rounding errors do not add up.
    """
    scaled = (before == floor).where(lr + (after - before), floor + (lr - floor) * ((after - floor) / (before - floor)))
    return (lr == before).where(after, scaled)


class LRScheduler(ABC):
    """Sets an optimiser's `lr` now, and again at each `step()`. A subclass gives the formula, as `rate`."""

    def __init__(self, optimizer: Optimizer | OptimizerGroup) -> None:
        self.optimizer = optimizer
        self.steps = Tensor(0, optimizer.params[0].device, dtypes.int32)
        self.version = Version(1, self.steps.device)
        for member in self._members():
            if member.initial_lr is None:
                member.initial_lr = member.lr.clone().requires_grad_(False)
        self._write(self._first_rate)

    def _members(self) -> list[Optimizer]:
        return self.optimizer.optimizers if isinstance(self.optimizer, OptimizerGroup) else [self.optimizer]

    @abstractmethod
    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        """The rate after an integer number of steps, for an optimiser that was made with the rate `initial`."""

    def step(self) -> None:
        """Move on by one step, or by one epoch if that is when this is called."""
        self._write(lambda lr, initial: self._next_rate(self.steps, lr, initial), advance=1)

    def _first_rate(self, lr: Tensor, initial: Tensor) -> Tensor:
        return _rescaled(lr, initial, self.rate(self.steps, initial))

    def _next_rate(self, steps: Tensor, lr: Tensor, initial: Tensor) -> Tensor:
        """The rate after `steps`, where it was `lr` one step before."""
        return _rescaled(lr, self.rate(steps - 1, initial), self.rate(steps, initial))

    def _momentum_at(self, steps: Tensor) -> Tensor | None:
        return None

    def _momentum(self) -> Tensor:
        momentum = self._momentum_at(self.steps)
        assert momentum is not None
        return momentum

    def _write(self, new_rate: Callable[[Tensor, Tensor], Tensor], advance: int = 0) -> None:
        def write() -> list[Tensor]:
            self.steps += advance
            return [member.lr.assign(new_rate(member.lr, member.initial_lr)) for member in self._members()]  # type: ignore[arg-type]

        rates = atomically(write)
        if self._momentum_at(self.steps) is not None:
            for member in self._members():
                if member._momentum == self._momentum:
                    continue
                if isinstance(member, LARS):
                    member.momentum = self._momentum  # which makes its velocities, if it had no momentum
                else:
                    member._momentum = self._momentum
        self.steps.realize(*rates)


class LinearLR(LRScheduler):
    """A warm-up: the rate goes in a straight line from `start_factor` to `end_factor` times its own, and stays there.

    >>> from nbgrad.nn.optim import SGD
    >>> optimizer = SGD([Tensor([1.0])], lr=8)
    >>> LinearLR(optimizer, start_factor=0.25, total_iters=2).step()
    >>> optimizer.lr.item()
    5.0
    """

    def __init__(
        self,
        optimizer: Optimizer | OptimizerGroup,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        _check_positive(total_iters=total_iters)
        if not (0 <= start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"the factors must be from 0 to 1, not {start_factor} and {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        progress = (steps.cast(initial.dtype) / self.total_iters).minimum(1)
        return initial * (self.start_factor * (1 - progress) + self.end_factor * progress)


class StepLR(LRScheduler):
    """The rate is multiplied by `gamma` every `step_size` steps.

    >>> from nbgrad.nn.optim import SGD
    >>> optimizer = SGD([Tensor([1.0])], lr=8)
    >>> StepLR(optimizer, step_size=1, gamma=0.5).step()
    >>> optimizer.lr.item()
    4.0
    """

    def __init__(self, optimizer: Optimizer | OptimizerGroup, step_size: int, gamma: float = 0.1) -> None:
        _check_positive(step_size=step_size, gamma=gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        return initial * self.gamma ** (steps // self.step_size).cast(initial.dtype)

    def _next_rate(self, steps: Tensor, lr: Tensor, initial: Tensor) -> Tensor:
        return (steps % self.step_size == 0).where(lr * self.gamma, lr)


class CosineAnnealingLR(LRScheduler):
    """The rate falls to `eta_min` in `T_max` steps, along half a cosine. As in PyTorch, it then rises again.

    >>> from nbgrad.nn.optim import SGD
    >>> optimizer = SGD([Tensor([1.0])], lr=8)
    >>> CosineAnnealingLR(optimizer, T_max=3).step()
    >>> round(optimizer.lr.item(), 4)
    6.0
    """

    def __init__(self, optimizer: Optimizer | OptimizerGroup, T_max: int, eta_min: float = 0.0) -> None:
        _check_positive(T_max=T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        return _cosine(initial, self.eta_min, steps.cast(initial.dtype) / self.T_max)

    def _next_rate(self, steps: Tensor, lr: Tensor, initial: Tensor) -> Tensor:
        before, after = self.rate(steps - 1, initial), self.rate(steps, initial)
        was_lowest = (steps - 1 - self.T_max) % (2 * self.T_max) == 0
        return was_lowest.where(after + (lr - before), _rescaled(lr, before, after, self.eta_min))


class OneCycleLR(LRScheduler):
    """The rate rises from `max_lr` / `div_factor` to `max_lr` over `pct_start` of the steps, then falls.

    It ends `final_div_factor` times lower than it began, and stays there. It sets the rate, whatever that was. With
    `cycle_momentum`, the momentum, or Adam's `b1`, goes from `max_momentum` to `base_momentum` and back meanwhile.

    >>> from nbgrad.nn.optim import SGD
    >>> optimizer = SGD([Tensor([1.0])])
    >>> OneCycleLR(optimizer, max_lr=8, total_steps=4, pct_start=0.5).step()
    >>> round(optimizer.lr.item(), 4)
    8.0
    """

    momenta: tuple[float, float, float] | None = None

    def __init__(
        self,
        optimizer: Optimizer | OptimizerGroup,
        max_lr: float,
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        _check_positive(max_lr=max_lr, total_steps=total_steps, div_factor=div_factor)
        _check_positive(final_div_factor=final_div_factor)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        self.anneal_strategy = anneal_strategy.strip().lower()
        if self.anneal_strategy not in ("cos", "linear"):
            raise ValueError(f'anneal_strategy must be "cos" or "linear", not {anneal_strategy!r}')
        self.rates = max_lr / div_factor, max_lr, max_lr / div_factor / final_div_factor
        if cycle_momentum:
            members = optimizer.optimizers if isinstance(optimizer, OptimizerGroup) else [optimizer]
            if not all(isinstance(member, LARS | LAMB) for member in members):
                raise ValueError("this optimiser has no momentum to cycle: pass cycle_momentum=False")
            if not (0 <= base_momentum < 1 and 0 <= max_momentum < 1):
                raise ValueError(f"a momentum is at least 0 and less than 1, not {base_momentum} and {max_momentum}")
            self.momenta = max_momentum, base_momentum, max_momentum
        self.peak, self.last = pct_start * total_steps - 1, total_steps - 1
        super().__init__(optimizer)

    def _between(self, start: float, end: float, steps: Tensor, length: float) -> Tensor:
        progress = (steps / length).minimum(1) if length > 0 else steps.ones_like()
        if self.anneal_strategy == "cos":
            return _cosine(start, end, progress)
        return start * (1 - progress) + end * progress

    def _cycle(self, values: tuple[float, float, float], steps: Tensor) -> Tensor:
        (first, middle, final), steps = values, steps.cast(self._members()[0].lr.dtype)
        second_half = self._between(middle, final, steps - self.peak, self.last - self.peak)
        return (steps <= self.peak).where(self._between(first, middle, steps, self.peak), second_half)

    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        return self._cycle(self.rates, steps)

    def _first_rate(self, lr: Tensor, initial: Tensor) -> Tensor:
        return self.rate(self.steps, initial)

    def _next_rate(self, steps: Tensor, lr: Tensor, initial: Tensor) -> Tensor:
        return self.rate(steps, initial)

    def _momentum_at(self, steps: Tensor) -> Tensor | None:
        return None if self.momenta is None else self._cycle(self.momenta, steps)


class SequentialLR(LRScheduler):
    """One formula after another: at each of `milestones` the next begins, from its own step 0.

    >>> from nbgrad.nn.optim import SGD
    >>> optimizer = SGD([Tensor([1.0])], lr=8)
    >>> warm_up, decay = LinearLR(optimizer, 0.25, total_iters=100), CosineAnnealingLR(optimizer, 900)
    >>> scheduler = SequentialLR(optimizer, [warm_up, decay], milestones=[100])
    >>> optimizer.lr.item()
    2.0
    """

    def __init__(
        self, optimizer: Optimizer | OptimizerGroup, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1 or any(a > b for a, b in itertools.pairwise((0, *milestones))):
            raise ValueError(f"{len(schedulers)} schedulers need one milestone fewer, in order, not {milestones}")
        if any(scheduler.optimizer is not optimizer for scheduler in schedulers):
            raise ValueError("the schedulers must all be for the same optimiser")
        # Their methods, since the schedulers themselves would bring step counts that are not used into a checkpoint.
        self._formulas, self.milestones = [scheduler.rate for scheduler in schedulers], list(milestones)
        super().__init__(optimizer)

    def _parts(self) -> list[tuple[int, LRScheduler]]:
        """Each scheduler, after the step at which it begins."""
        schedulers = [formula.__self__ for formula in self._formulas]  # type: ignore[attr-defined]
        return list(zip([0, *self.milestones], schedulers, strict=True))

    def rate(self, steps: Tensor, initial: Tensor) -> Tensor:
        (_, first), *others = self._parts()
        rate = first.rate(steps, initial)
        for start, part in others:
            rate = (steps >= start).where(part.rate(steps - start, initial), rate)
        return rate

    def _first_rate(self, lr: Tensor, initial: Tensor) -> Tensor:
        return self.rate(self.steps, initial)  # each part has scaled it, as it was made

    def _next_rate(self, steps: Tensor, lr: Tensor, initial: Tensor) -> Tensor:
        rate = lr
        for start, part in self._parts():
            own = (steps == start).where(part.rate(steps - start, initial), part._next_rate(steps - start, lr, initial))
            rate = (steps >= start).where(own, rate)
        return rate

    def _momentum_at(self, steps: Tensor) -> Tensor | None:
        """A part that cycles it holds it at its first value until it begins, and at its last once it has ended."""
        momentum = None
        for (start, part), stop in zip(self._parts(), [*self.milestones, 2**31 - 1], strict=True):
            if (own := part._momentum_at((steps.minimum(stop - 1) - start).maximum(0))) is not None:
                momentum = own if momentum is None else (steps >= start).where(own, momentum)
        return momentum
