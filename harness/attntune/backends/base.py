"""Configs, and the knobs that they set."""

import dataclasses
from dataclasses import dataclass
from typing import Any

KnobValue = int | bool | str  # in this order, pydantic reads a stored 1.0 as 1 and not as true


def spell(value: object) -> str:
    """A knob's value as TOML and `--config` write it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@dataclass(frozen=True)
class Config:
    """The name of a backend as `family`, and a value for each of its `knobs`."""

    family: str
    knobs: dict[str, KnobValue]

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.knobs.items())))

    def __str__(self) -> str:
        return ",".join(f"{name}={spell(value)}" for name, value in self.knobs.items())


def knob(*values: KnobValue, opt_in: bool = False) -> Any:
    """Declares a field of a family's knobs with the values that it can take, in order.

    The `Attributes` of the class's docstring describe it, or else those of the families package.
    With `opt_in`, the search keeps to the first unless a study lists the others.
    """
    return dataclasses.field(
        metadata={"values": values, "searched": values[:1] if opt_in else values}
    )
