"""Lets torch.compile trace a mod without a graph break.

torch.compile has to run the mod itself, to learn which tensors and numbers it reads. But the real tracer is too
intricate for it to follow. So the mod runs on stand-ins, and each of its calls is only written down on a tape. The
tape is a constant of the graph. Playing it back gives a mod again, which the real tracer takes out of
torch.compile's sight.

Whatever the tape cannot hold raises an exception. The caller then traces the mod outside the graph instead.
"""

from __future__ import annotations

import hashlib
import operator
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from megattn.formulas.tracing.binding import Binding, as_function
from megattn.formulas.tracing.values import PartlyIndexed

Step = tuple[Any, ...]  # a torch function, then its encoded arguments and keyword arguments
_AUGMENTED = {  # what torch.compile calls for `+=` and the like
    "add_": operator.add,
    "sub_": operator.sub,
    "mul_": operator.mul,
    "div_": operator.truediv,
    "__iand__": operator.and_,
    "__ior__": operator.or_,
}
_tapes: dict[str, Any] = {}  # every tape that a graph refers to, by a digest of its contents


class Tape(torch.overrides.TorchFunctionMode):
    """The calls that one mod made. Its arguments are the first values, and each step adds one more.

    A stand-in for a value is an empty tensor of that value's dtype, which carries its place on the tape. It lies on
    the meta device, so that anything computed from it behind the tape's back can be recognised.
    """

    def __init__(self, inputs: int, tensors: list[Tensor], device: torch.device, dtype: torch.dtype) -> None:
        self.inputs, self.tensors, self.device, self.dtype = inputs, tensors, device, dtype
        self.steps: list[Step] = []
        self.depth = _autograd_functions_entered()

    def record(self, mod: Callable[..., Any]) -> tuple[tuple[Step, ...], Any]:
        """Runs the mod, and returns its steps and its encoded result."""
        # Inside a checkpoint, torch.compile takes entering a mode for a side effect, although it is undone at once.
        return _disable_side_effect_safety_checks_for_current_subtracer(Tape._record, self, mod)

    def _record(self, mod: Callable[..., Any]) -> tuple[tuple[Step, ...], Any]:
        with torch.enable_grad():
            arguments = [self._stand_in(index) for index in range(self.inputs)]
            with self:
                result = as_function(mod)(*arguments)
        encoded = self._encoded(result, fixed=False)
        return tuple(self.steps), encoded

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__ == "__get__" or not _holds_stand_in([*args, *kwargs.values()]):
            return function(*[self._real(x) for x in args], **{name: self._real(x) for name, x in kwargs.items()})
        if not torch.is_grad_enabled() or _autograd_functions_entered() != self.depth:
            raise NotImplementedError("a tape cannot hold a change to the gradient")
        fixed = function.__name__ in ("__pow__", "pow")  # only a known exponent can be multiplied out
        named = tuple([(name, self._encoded(x, fixed)) for name, x in kwargs.items()])
        augmented = function.__name__ in _AUGMENTED and _holds_stand_in(args[0])
        self.steps.append((_AUGMENTED[function.__name__] if augmented else function, self._encoded(args, fixed), named))
        if augmented:
            args[0].place_on_tape = None  # `x += 1` gives x a new value. Any other name for the old one is now unclear.
        return self._stand_in(self.inputs + len(self.steps) - 1)

    def _real(self, x: Any) -> Any:
        """A mod that makes a tensor on `score.device` means the call's device."""
        return self.device if isinstance(x, torch.device) and x.type == "meta" else x

    def _stand_in(self, index: int) -> Tensor:
        samples = tuple([(x.ndim, x.dtype) for x in self.tensors])
        dtype = _dtype_of(tuple(self.steps), index, self.inputs, samples, self.dtype)
        if dtype is None:
            raise NotImplementedError("the real tracer refuses this step")
        x: Any = torch.empty((), dtype=dtype, device="meta")
        x.place_on_tape = index
        return x

    def _encoded(self, x: Any, fixed: bool) -> Any:
        if isinstance(x, (tuple, list)):
            return "tuple", *[self._encoded(item, fixed) for item in x]
        if _holds_stand_in(x):
            if x.place_on_tape is None:
                raise NotImplementedError("this value was changed in place")
            return "value", x.place_on_tape
        if isinstance(x, slice):
            return "slice", *[self._encoded(item, True) for item in (x.start, x.stop, x.step)]
        if isinstance(x, int) and not (fixed or isinstance(x, bool) or has_static_value(x)):
            x = torch.full((), x, dtype=torch.int64, device=self.device)  # such as a dynamic length
        if isinstance(x, np.ndarray):  # torch.compile makes an array of a numpy number, too
            x = torch.as_tensor(x)
        if not isinstance(x, Tensor):
            return "plain", guard_scalar(x) if isinstance(x, (int, float)) else x
        if x.is_meta and self.device.type != "meta":
            raise NotImplementedError("a function that the tape cannot see took a stand-in")
        for place, known in enumerate(self.tensors):
            if known is x:
                return "tensor", place
        self.tensors.append(x)
        return "tensor", len(self.tensors) - 1


def _holds_stand_in(x: Any) -> bool:
    if isinstance(x, (tuple, list)):
        return any([_holds_stand_in(item) for item in x])  # noqa: C419  (torch.compile traces a list faster)
    return isinstance(x, Tensor) and hasattr(x, "place_on_tape")


@dataclass(frozen=True)
class Playback:
    """A recorded mod, as a mod again."""

    recorded: tuple[tuple[Step, ...], Any]  # what `Tape.record` returned
    tensors: Sequence[Tensor]

    def __call__(self, *arguments: Any) -> Any:
        (steps, result), values = self.recorded, list(arguments)

        def decoded(encoded: Any) -> Any:
            kind, *rest = encoded
            if kind in ("tuple", "slice"):
                return tuple(map(decoded, rest)) if kind == "tuple" else slice(*map(decoded, rest))
            return rest[0] if kind == "plain" else (values if kind == "value" else self.tensors)[rest[0]]

        for function, args, kwargs in steps:
            values.append(_call(function, decoded(args), {name: decoded(x) for name, x in kwargs}))
        return decoded(result)


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A method of Tensor becomes the method of that name, since the first argument may now be one of the tracer's."""
    if getattr(Tensor, name := function.__name__, None) is function:
        return getattr(args[0], "__rtruediv__" if name == "__rdiv__" else name)(*args[1:], **kwargs)
    return function(*args, **kwargs)


@torch.compiler.assume_constant_result
def stored(tapes: Any) -> str:
    """Keeps these constants, and returns a key that can stand in a graph."""
    key = hashlib.sha256(repr(tapes).encode()).hexdigest()
    _tapes[key] = tapes
    return key


def fetched(key: str) -> Any:
    return _tapes[key]


@torch.compiler.assume_constant_result
def _dtype_of(steps: tuple[Step, ...], index: int, inputs: int, tensors: Any, dtype: torch.dtype) -> Any:
    binding = Binding((1, 1, 1, 1), torch.device("meta"), dtype)
    samples = [torch.empty((1,) * ndim, dtype=own, device="meta") for ndim, own in tensors]
    try:
        value = Playback((steps, ("value", index)), samples)(*binding.arguments()[-inputs:])
    except (ValueError, TypeError, AttributeError):
        return None
    return value.table.dtype if isinstance(value, PartlyIndexed) else value.dtype


@torch.compiler.assume_constant_result
def _autograd_functions_entered() -> int:
    """Counts the calls of an autograd.Function's `apply` that torch.compile is in the middle of tracing.

    It would trace such a call on stand-ins as if only `forward` existed, and so lose the function's own gradient.
    """
    return sum(frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(None))
