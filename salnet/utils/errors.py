"""Errors that a user can correct. The command line prints them without a traceback."""

from collections.abc import Iterable


class SalnetError(ValueError):
    """Bad input or a bad setting. The message names the cause and the remedy.

    Example:
        >>> try:
        ...     model.explain(images[:1]).heatmap(0, "round")
        ... except salnet.SalnetError as error:
        ...     print(error)
        'round' is not one of the classes: flat, tall.
    """


class ImageError(SalnetError):
    """One image cannot be read."""


def format_list(names: Iterable[object], max_count: int = 20) -> str:
    """Join the first `max_count` names with commas, and count the rest."""
    items = [str(name) for name in names]
    suffix = f" and {len(items) - max_count} more" if items[max_count:] else ""
    return ", ".join(items[:max_count]) + suffix
