"""What a back end is: a function of a call, and a list of the features that it supports. This module needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Set
from typing import TYPE_CHECKING, Any

from megattn.core.operands import FIELDS, Result
from megattn.core.settings import Settings

if TYPE_CHECKING:
    from megattn.core.call import Call

# A feature has the name of its field in Settings or Operands, unless it is renamed here. None marks a field that no
# back end needs to list: all must honour it, or another field stands for it, or it never reaches a back end.
_RENAMED: dict[str, str | None] = {
    "needs_lse": "lse",
    "needs_max": "max_logit",
    "q_ids": "segment_ids",
    **dict.fromkeys(("scale", "split", "q", "k", "v", "k_ids", "sinks", "mesh_position", "seed", "without")),
    **dict.fromkeys(("angles", "gains", "parents")),
}
_SETTINGS = tuple(
    (place, feature, Settings._field_defaults[name])
    for place, name in enumerate(Settings._fields)
    if (feature := _RENAMED.get(name, name))
)
_OPERANDS = tuple(
    (place, feature)
    for place, name in enumerate(FIELDS)
    if name != "captured" and (feature := _RENAMED.get(name, name))
)
FEATURES = frozenset(
    {feature for _, feature, _ in _SETTINGS}
    | {feature for _, feature in _OPERANDS}
    | {"backward", "float64", "ring", "ulysses", "xla_mesh"}
)
TRANSFORMS = "rule for torch.func or forward mode"  # Only `reference` supports all of these.


class Backend(ABC):
    """One way to compute attention.

    Attributes:
        name: What `backend=` calls it.
        supports: The features that `attend` honours. A call that uses any other is refused before it gets there.
        ignores_padding: Whether `attend` itself keeps a NaN in a padded token, or in its cotangent, from spreading.
            If not, megattn puts zeros there first, which takes a copy of each tensor.
    """

    name: str
    supports: Set[str]
    ignores_padding: bool = False

    @abstractmethod
    def attend(self, call: Call) -> Result:
        """Computes attention from `call.settings` and `call.operands`. No dimension of the tensors is empty."""

    def obstacle(self, call: Call, device_type: str) -> str | None:
        """Returns what this back end lacks for a call whose features it has all listed, or None if it lacks nothing.

        This is for limits that depend on the device or the shapes. The text completes the words "backend x has no".
        """
        return None

    def _outputs_for(self, call: Call, result: Result) -> list[Any] | None:
        """Returns the outputs of the forward op from which `attend` would make this result, if that can be told.

        A ring's backward pass then need not run the forward pass again.
        """
        return None


def unlisted_feature(call: Call, supports: Set[str]) -> str | None:
    """Returns the first feature that the call uses and `supports` does not list.

    The features follow from the fields of Settings and Operands. So a new field is refused by every back end until
    that back end lists it, and can never be dropped in silence.
    """
    settings, operands = call.settings, call.operands
    for place, feature, default in _SETTINGS:
        if feature not in supports and (settings[place] is not None if default is None else settings[place] != default):
            return feature
    for place, feature in _OPERANDS:
        if feature not in supports and operands[place] is not None:
            return feature
    if "float64" not in supports and operands.q.dtype.itemsize == 8:
        return "float64"
    if "backward" not in supports and call.needs_gradient():
        return "backward"
    strategy = "all_gather" if settings.split is None else settings.split.strategy
    return None if strategy == "all_gather" or strategy in supports else strategy
