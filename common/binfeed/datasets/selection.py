"""Chooses a stratified part of a dataset, from its names and labels alone."""

from collections import defaultdict
from collections.abc import Iterable
from hashlib import blake2b

from binfeed.batches.format import Record
from binfeed.batches.subset import Subset


def select(records: Iterable[Record], subset: Subset) -> set[str]:
    """The chosen sources. Samples without a label form one class.

    All samples stand in one queue, of which a limit takes the front, so a smaller selection lies inside a
    larger one. A sample's place is the share of its class that comes before it: every class is served once,
    and from then on in proportion to its size.
    """
    key = str(subset.seed).encode()
    classes: dict[int | None, list[tuple[bytes, str]]] = defaultdict(list)
    for record in records:
        # Stored sets depend on this hash. A random generator's stream may change with its library.
        rank = blake2b(record.source.encode(errors="surrogatepass"), key=key, digest_size=16).digest()
        classes[record.label].append((rank, record.source))
    queue: list[tuple[float, bytes, str]] = []
    for members in classes.values():
        kept = sorted(members)[: subset.per_class]
        queue += [(place / len(kept), *member) for place, member in enumerate(kept[: subset.limit])]
    return {source for _, _, source in sorted(queue)[: subset.limit]}
