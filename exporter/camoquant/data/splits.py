"""Selection of the training or test split of a dataset that has both."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from camoquant._utils.errors import DataError
from camoquant._utils.progress import log
from camoquant.data.layout import Subset

Split = Literal["train", "test"]

_SPLIT_NAME_PATTERN = re.compile(
    r"(.*[-_ ])?((?P<train>tr|train|training)|(?P<val>val|valid|validation)|(?P<test>te|test|testing))"
    r"([-_ ]?(set|data|dataset))?",
    re.IGNORECASE,
)


def select_split(subsets: Sequence[Subset], root: Path, split: Split | None) -> list[Subset]:
    """Filter `subsets` to one split, or return all of them if the directory names define fewer than two splits.

    Args:
        subsets: The images below `root`.
        root: The dataset directory. Only directory names below `root` define splits.
        split: The split to select. A validation split can serve as "test".

    Raises:
        DataError: There are several splits, and `split` does not identify exactly one, or an image is in no split.
    """
    directories = {image_path.parent for subset in subsets for image_path in subset.images}
    split_by_directory = {directory: _locate_split(directory, root) for directory in directories}
    split_names = {split_name for split_name, _ in split_by_directory.values()}
    if len(split_names - {None}) < 2:
        return list(subsets)
    matching_names = split_names & {"train"} if split == "train" else split_names - {"train"}
    if split is None or None in split_names or len(matching_names) != 1:
        candidate_directories = ", ".join(
            sorted({str(path) for split_name, path in split_by_directory.values() if split_name})
        )
        raise DataError(f"{root} has several splits: {candidate_directories}. Pass one of them.")
    selected_directories = {
        directory: path for directory, (split_name, path) in split_by_directory.items() if split_name in matching_names
    }
    log.info("Using the split %s", ", ".join(sorted({str(path) for path in selected_directories.values()})))
    filtered_subsets = (
        subset._replace(
            images=[image_path for image_path in subset.images if image_path.parent in selected_directories]
        )
        for subset in subsets
    )
    return [subset for subset in filtered_subsets if subset.images]


def _locate_split(directory: Path, root: Path) -> tuple[str | None, Path]:
    """Return the name and path of the outermost split between `root` and `directory`, or (None, `directory`)."""
    path = root
    for name in directory.relative_to(root).parts:
        path /= name
        if match := _SPLIT_NAME_PATTERN.fullmatch(name):
            return next(split_name for split_name, text in match.groupdict().items() if text), path
    return None, directory
