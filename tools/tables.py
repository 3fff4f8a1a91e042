"""Incremental printing of Markdown tables."""


def print_row(*cells: str) -> None:
    """Print `cells` as one table row, and flush stdout."""
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*titles: str) -> None:
    """Print the header row with `titles`, and the delimiter row."""
    print_row(*titles)
    print_row(*["---"] * len(titles))
