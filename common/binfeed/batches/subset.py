"""Which part of its dataset a set holds. datasets/selection.py makes the choice."""

from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Subset:
    """`chosen_from` counts the samples that there were to choose from, once the choice is made."""

    limit: int | None = None
    per_class: int | None = None
    seed: int = 0
    chosen_from: int | None = None

    def flags(self) -> list[str]:
        """The words that ask for this on a command line."""
        values = {"--limit": self.limit, "--per-class": self.per_class, "--seed": self.seed}
        return [word for flag, value in values.items() if value is not None for word in (flag, str(value))]

    def __str__(self) -> str:
        whole = "" if self.chosen_from is None else f" of the dataset's {self.chosen_from:,} samples"
        return f"subset{whole} ({' '.join(self.flags())})"

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        values = {field.name: stored[field.name] for field in fields(cls)}
        if any(value is not None and type(value) is not int for value in values.values()):
            raise ValueError("subset holds something other than whole numbers")
        return cls(**values)
