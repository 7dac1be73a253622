"""Which part of its dataset a set holds. sources/selection.py makes the choice."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Subset:
    """The options that choose a subset. Once it is chosen, `chosen_from` counts the candidates."""

    limit: int | None = None
    per_class: int | None = None
    seed: int = 0
    chosen_from: int | None = None

    def flags(self) -> list[str]:
        """Give the words that ask for this on a command line."""
        values = {"--limit": self.limit, "--per-class": self.per_class, "--seed": self.seed}
        return [word for flag, value in values.items() if value is not None for word in (flag, str(value))]

    def __str__(self) -> str:
        whole = "" if self.chosen_from is None else f" of the dataset's {self.chosen_from:,} samples"
        return f"subset{whole} ({' '.join(self.flags())})"
