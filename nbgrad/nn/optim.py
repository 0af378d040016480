"""Optimisers: rules that move parameters against their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nbgrad.nn.optimizer import Change, Optimizer, OptimizerGroup, check_range
from nbgrad.nn.state import LaterState
from nbgrad.tensor import Tensor, dtypes, primitives

__all__ = ["LAMB", "LARS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup"]


def _trust(weight: Tensor, direction: Tensor, coefficient: float = 1.0, decay: float = 0.0) -> Tensor:
    """The trust ratio, which scales a step in proportion to the weight's norm. It is 1 if either norm is 0."""
    size, length = weight.square().sum().sqrt(), direction.square().sum().sqrt()
    return ((size > 0) & (length > 0)).where(coefficient * size / (length + decay * size), 1)


def _is_on(momentum: object) -> bool:
    return isinstance(momentum, Tensor) or callable(momentum) or momentum != 0


class LARS(Optimizer):
    """Momentum, with each tensor's step scaled by `tcoef`·|weight| / (|gradient| + `weight_decay`·|weight|).

    `tcoef=0` leaves that out. With `classic`, the rate is applied before the momentum and not after. `pre_wd` adds the
    weight decay to the gradient; otherwise it shrinks the weight directly. `ns_params` orthogonalises each step.

    >>> w = Tensor([4.0])
    >>> optimizer = LARS([w], lr=1, weight_decay=0, tcoef=0.25)
    >>> _ = (w * 100).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 4)
    3.0
    """

    _running = ("velocity",)

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 0.0001,
        ns_steps: int = 0,
        ns_params: Sequence[float] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
    ) -> None:
        check_range(momentum=momentum, weight_decay=weight_decay, ns_steps=ns_steps, tcoef=tcoef)
        super().__init__(params, lr)
        self.velocity = self._zeros() if momentum else []
        self.momentum, self.weight_decay, self.ns_steps, self.ns_params = momentum, weight_decay, ns_steps, ns_params
        self.nesterov, self.classic, self.pre_wd, self.tcoef = nesterov, classic, pre_wd, tcoef

    @property
    def momentum(self) -> float:
        return self._read_momentum()

    @momentum.setter
    def momentum(self, momentum: float | Callable[[], Tensor]) -> None:
        if _is_on(momentum) and not self.velocity:
            self.velocity = [LaterState(zeros, requires_grad=False) for zeros in self._zeros()]
        self._momentum = momentum

    def _updates(self, changes: Sequence[Change]) -> Iterator[Sequence[Tensor]]:
        momentum = self._momentum_now()
        return (self._update(*change, momentum) for change in changes)

    def _update(
        self, place: int, weight: Tensor, gradient: Tensor, lr: Tensor, momentum: float | Tensor
    ) -> Sequence[Tensor]:
        rate = lr * _trust(weight, gradient, self.tcoef, self.weight_decay) if self.tcoef else lr
        if self.weight_decay and self.pre_wd:
            gradient = gradient + self.weight_decay * weight
        elif self.weight_decay:
            weight = weight * (1 - lr * self.weight_decay)
        step = gradient * rate if self.classic else gradient
        state = []
        if _is_on(momentum):
            velocity = self.velocity[place]
            state.append(velocity.assign(momentum * velocity + step))
            step = step + momentum * velocity if self.nesterov else velocity
        if self.ns_params and step.numel():
            step = self._orthogonal(step.flatten(1) if step.ndim > 1 else step.reshape(1, -1)).reshape(step.shape)
        return weight - (step if self.classic else step * rate), *state

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        return matrix.newton_schulz(self.ns_steps, self.ns_params or ())


class SGD(LARS):
    """Gradient descent, with momentum if asked. With `classic`, the rate is applied before the momentum.

    >>> w = Tensor([1.0])
    >>> optimizer = SGD([w], lr=0.25)
    >>> _ = (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.item()
    0.5
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        classic: bool = False,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay, nesterov=nesterov, classic=classic, tcoef=0.0)


class Muon(LARS):
    """Momentum whose step, as a matrix [first axis, the rest], is made nearly orthogonal by `newton_schulz`.

    As in PyTorch, the step of a tall matrix is then scaled by √(rows / columns). A vector is one row.

    >>> w = Tensor.zeros(2, 2)
    >>> optimizer = Muon([w], lr=1, ns_steps=12, ns_params=(1.5, -0.5))
    >>> _ = (w * Tensor([[-9.0, 0.0], [0.0, -1.0]])).sum().backward()
    >>> optimizer.step()
    >>> w.numpy().round(3).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_steps: int = 5,
        ns_params: Sequence[float] = (3.4445, -4.775, 2.0315),
        nesterov: bool = True,
    ) -> None:
        super().__init__(
            params, lr, momentum, weight_decay, ns_steps, ns_params, nesterov, classic=False, pre_wd=False, tcoef=0.0
        )

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        return super()._orthogonal(matrix) * math.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))


class LAMB(Optimizer):
    """AdamW, with each tensor's step scaled to `lr` times the weight's own length. `adam=True` leaves that out.

    >>> w = Tensor([4.0])
    >>> optimizer = LAMB([w], lr=0.25)
    >>> _ = (w * 100).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 4)
    3.0
    """

    _running = ("m", "v")

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-06,
        weight_decay: float = 0.0,
        adam: bool = False,
        *,
        betas: tuple[float, float] | None = None,
    ) -> None:
        b1, b2 = betas or (b1, b2)
        check_range(1, b1=b1, b2=b2)
        check_range(eps=eps, weight_decay=weight_decay)
        super().__init__(params, lr)
        self.b1, self.b2, self.eps, self.weight_decay, self.adam = b1, b2, eps, weight_decay, adam
        self.m, self.v = self._zeros(), self._zeros()
        # A parameter counts only the steps in which it had a gradient. One vector holds all the counts, so that one
        # kernel advances them, and a parameter's place in it is data, so that those of one shape share a kernel.
        self.steps = Tensor([0] * len(self.params), self.lr.device, dtypes.int32)
        self._place = self._places(len(self.params))

    def _places(self, count: int) -> Callable[[int], Tensor]:
        """Each parameter's index, as a tensor. They are behind a function, since a list would be checkpointed."""
        return [Tensor(place, self.lr.device, dtypes.int32) for place in range(count)].__getitem__

    @property
    def b1(self) -> float:
        return self._read_momentum()

    @b1.setter
    def b1(self, b1: float | Callable[[], Tensor]) -> None:
        self._momentum = b1

    @property
    def betas(self) -> tuple[float, float]:
        return self.b1, self.b2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        self.b1, self.b2 = betas

    def _state_for(self, params: list[Tensor], old_places: list[int | None]) -> dict[str, Any]:
        places = [len(self.params) if place is None else place for place in old_places]
        steps = self.steps.pad((0, 1))[Tensor(places, self.steps.device)].clone()
        return super()._state_for(params, old_places) | {"steps": steps, "_place": self._places(len(params))}

    def _updates(self, changes: Sequence[Change]) -> Iterator[Sequence[Tensor]]:
        stepping = {change.place for change in changes}
        mask = [place in stepping for place in range(len(self.params))]
        steps = self.steps.assign(self.steps + (1 if all(mask) else mask)).cast(self.lr.dtype)
        # 1 / (1 - bᵗ) makes up for an average's start at zero.
        b1, b2 = self._momentum_now(), self.b2
        logarithms = [b.log() if isinstance(b, Tensor) else math.log(b) if b else -math.inf for b in (b1, b2)]
        factors = [-1 / (steps * logarithm).expm1() for logarithm in logarithms]
        for place, weight, gradient, lr in changes:
            m, v = self.m[place], self.v[place]
            m.assign(b1 * m + (1 - b1) * gradient)
            v.assign(b2 * v + (1 - b2) * (gradient * gradient))
            first, second = (primitives.gather(x, (self._place(place),)).cast(weight.dtype) for x in factors)
            direction = m * first / ((v * second).sqrt() + self.eps)
            if self.weight_decay:
                direction = direction + self.weight_decay * weight
            yield weight - (lr if self.adam else lr * _trust(weight, direction)) * direction, m, v, self.steps


class AdamW(LAMB):
    """Adam, which also shrinks each weight by `lr`·`weight_decay` of itself.

    >>> w = Tensor([4.0])
    >>> optimizer = AdamW([w], lr=0.5, weight_decay=0.25)
    >>> _ = (w * 100).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 4)
    3.0
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-08,
        weight_decay: float = 0.01,
        *,
        betas: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, weight_decay, adam=True, betas=betas)


class Adam(LAMB):
    """Steps along the gradient's running mean, divided by the root of its running mean square.

    >>> w = Tensor([4.0])
    >>> optimizer = Adam([w], lr=0.5)
    >>> _ = (w * 100).sum().backward()
    >>> optimizer.step()
    >>> round(w.item(), 4)
    3.5
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float | Tensor = 0.001,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-08,
        *,
        betas: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(params, lr, b1, b2, eps, adam=True, betas=betas)
