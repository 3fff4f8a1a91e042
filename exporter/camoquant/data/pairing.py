"""Pairing of images with masks by relative path and stem."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from camoquant._utils.errors import DataError

_IMAGE_AFFIX_PATTERN = re.compile(r"^(image|img|rgb)[-_ ]?(?=\d)|[-_ ](image|img|rgb|sat)$")
"""An image stem's affix that the mask's affix may replace, as in img_001 and mask_001."""

_MAX_AFFIX_CANDIDATE_COUNT = 16
"""Each candidate is tested against every image, so the limit keeps pairing linear in the file count."""


class FileKey(NamedTuple):
    """A relative path without its extension, independent of letter case and Unicode normalization."""

    directory: str
    stem: str


class _NamingRule(NamedTuple):
    prefix: str = ""
    suffix: str = ""
    use_affix_replacement: bool = False

    def get_mask_key(self, image_key: FileKey) -> FileKey:
        stem = _IMAGE_AFFIX_PATTERN.sub("", image_key.stem) if self.use_affix_replacement else image_key.stem
        return FileKey(image_key.directory, self.prefix + stem + self.suffix)


def index_files(paths: Iterable[Path], root: Path) -> dict[FileKey, Path]:
    """Index `paths`, which are below `root`, by key.

    Raises:
        DataError: Two files have the same key, so they would share a mask.
    """
    path_by_key: dict[FileKey, Path] = {}
    root_depth = len(root.parts)
    for path in paths:
        key = FileKey(_normalize_name("/".join(path.parts[root_depth:-1])), _normalize_name(path.stem))
        if (existing_path := path_by_key.setdefault(key, path)) is not path:
            raise DataError(f"{existing_path} and {path} have the same stem. Rename one of them.")
    return path_by_key


def pair_masks(image_paths: dict[FileKey, Path], mask_paths: dict[FileKey, Path], mask_directory: Path) -> list[Path]:
    """Return the mask path of each image, in the order of `image_paths`.

    A mask's key equals the image's key, optionally with a prefix and a suffix that all masks share.

    Args:
        image_paths: The image files, indexed by `index_files`.
        mask_paths: The mask files, indexed by `index_files`.
        mask_directory: The directory to name in error messages.

    Raises:
        DataError: An image has no mask, or several naming rules match.
    """
    rule = (
        _NamingRule()
        if image_paths.keys() <= mask_paths.keys()
        else _infer_rule(list(image_paths), mask_paths, mask_directory)
    )
    mask_keys = [rule.get_mask_key(key) for key in image_paths]
    if unpaired_images := [
        image_path for image_path, key in zip(image_paths.values(), mask_keys, strict=True) if key not in mask_paths
    ]:
        raise DataError(
            f"{unpaired_images[0]} has no mask in {mask_directory} (images without one: {len(unpaired_images)})."
        )
    return [mask_paths[key] for key in mask_keys]


def _infer_rule(image_keys: Sequence[FileKey], mask_paths: dict[FileKey, Path], mask_directory: Path) -> _NamingRule:
    """Return the rule that pairs more than half of `image_keys`, or the identity rule if there is none."""
    for use_affix_replacement in (False, True):
        candidate_rules = dict.fromkeys(
            rule
            for image_key in (image_keys[0], image_keys[len(image_keys) // 2], image_keys[-1])
            for rule in _propose_rules(image_key, mask_paths, use_affix_replacement)
        )
        rules = [
            rule
            for rule in candidate_rules
            if 2 * len(mask_paths.keys() & map(rule.get_mask_key, image_keys)) > len(image_keys)
        ]
        if len(rules) > 1:
            examples = (
                next(mask_paths[key] for key in map(rule.get_mask_key, image_keys) if key in mask_paths)
                for rule in rules
            )
            raise DataError(
                f"{mask_directory} has several masks for each image: {', '.join(path.name for path in examples)}. "
                "Move one kind to a separate directory, and pass it with --masks."
            )
        if rules and len(set(map(rules[0].get_mask_key, image_keys))) == len(image_keys):
            return rules[0]
    return _NamingRule()


def _propose_rules(
    image_key: FileKey, mask_keys: Collection[FileKey], use_affix_replacement: bool
) -> list[_NamingRule]:
    """Return the shortest affixes that turn `image_key` into a mask key without extending a number or a word."""
    stem = _NamingRule(use_affix_replacement=use_affix_replacement).get_mask_key(image_key).stem
    prefix_class, suffix_class = (r"\d" if character.isdigit() else r"[^\W\d_]" for character in (stem[:1], stem[-1:]))
    pattern = re.compile(rf"(?<!{prefix_class}){re.escape(stem)}(?!{suffix_class})")
    rules = [
        _NamingRule(mask_key.stem[: match.start()], mask_key.stem[match.end() :], use_affix_replacement)
        for mask_key in mask_keys
        if mask_key.directory == image_key.directory
        for match in pattern.finditer(mask_key.stem)
    ]
    return sorted(rules, key=lambda rule: len(rule.prefix + rule.suffix))[:_MAX_AFFIX_CANDIDATE_COUNT]


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
