"""Dataset directory layouts and file naming conventions. Discovery does not decode, so the files are empty."""

import pytest

from camoquant._utils.errors import DataError
from camoquant._utils.progress import log
from camoquant.data.samples import find_images, find_prediction_paths, find_samples

COD10K_FILES = [
    f"{split}/{directory}/{split}-1.{'jpg' if directory == 'Image' else 'png'}"
    for split in ("Train", "Test")
    for directory in ("Image", "GT_Object", "GT_Edge", "GT_Instance")
]


def create_files(root_directory, names):
    """Create an empty file under `root_directory` for each relative path in `names`."""
    for name in names:
        (root_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / name).touch()


def get_relative_names(paths, root_directory):
    return [path.relative_to(root_directory).as_posix() for path in paths]


def find_pairs(root_directory, mask_directory=None, **options):
    """Return the mask path of each image that `find_samples` finds, both relative to `root_directory`."""
    samples = find_samples(root_directory, mask_directory, require_masks=True, **options)
    return dict(get_relative_names(vars(sample).values(), root_directory) for sample in samples)


@pytest.mark.parametrize(
    ("pairs", "other_files"),
    [
        ({"Imgs/a.jpg": "GT/a.png", "Imgs/later/a.jpg": "GT/later/a.png"}, ["Imgs/.cache/a.jpg", "Edge/a.png"]),
        ({"fox/Imgs/0.jpg": "fox/GT/0.png", "owl/Imgs/0.jpg": "owl/GT/0.png"}, []),
        ({"a.jpg": "masks/a.png", "clip/a.jpg": "masks/clip/a.png"}, []),
        ({"JPEGImages/train/0.jpg": "Annotations/train/0.png", "JPEGImages/owl/0.jpg": "Annotations/owl/0.png"}, []),
        ({"DUTS-TE-Image/a.jpg": "DUTS-TE-Mask/a.png"}, []),
        ({"RGB/a.jpg": "GT/a.png"}, ["depth/a.png"]),
        ({"Original/a.tif": "Ground Truth/a.tif"}, []),
        ({"images/a.jpg": "labels/a.png"}, ["annotations/a.json"]),
        ({"images/a.jpg": "masks/a.png"}, ["labels/a.png"]),
        ({f"Imgs/{stem}.jpg": f"GT/{stem}_segmentation.png" for stem in (1, 10, 11, 100)}, []),
        ({f"Imgs/{stem}.jpg": f"GT/Mask{stem}.png" for stem in (1, 11, 21)}, []),
        ({f"Imgs/{stem}.jpg": f"GT/{stem}_gt.png" for stem in ("cat", "cat_2")}, []),
        ({f"Imgs/{clip}/0.jpg": f"GT/{clip}/gt_0_m.png" for clip in ("fox", "owl")}, []),
        ({f"Imgs/img_{stem}.jpg": f"GT/mask_{stem}.png" for stem in (1, 2)}, []),
        ({"Imgs/7_sat.jpg": "GT/7_mask.png"}, []),
        ({"Imgs/a.jpg": "GT/a.png"}, ["GT/a_edge.png"]),
    ],
)
def test_images_are_paired_with_their_masks(tmp_path, pairs, other_files):
    create_files(tmp_path, [*pairs, *pairs.values(), *other_files])
    assert find_pairs(tmp_path) == pairs
    assert get_relative_names(find_images(tmp_path), tmp_path) == sorted(pairs)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["Imgs/a.jpg", "GT/a.png", "masks/a.png"], "several mask directories: GT, masks"),
        (["Imgs/a.jpg", "images/a.jpg", "GT/a.png"], "several image directories: Imgs, images"),
        (["Imgs/a.jpg", "GT/a_edge.png", "GT/a_gt.png"], "several masks for each image: a_gt.png, a_edge.png"),
        (["Imgs/1.jpg", "GT/10.png"], "1.jpg has no mask"),
        (["Imgs/train_1.jpg", "GT/test_1.png"], "train_1.jpg has no mask"),
        (["Imgs/fox/0.jpg", "GT/owl/0.png"], "0.jpg has no mask"),
        (["Imgs/a.jpg", "Imgs/b.jpg", "Imgs/c.jpg", "GT/b_m.png", "GT/c_m.png"], r"a.jpg has no mask .*: 1\)"),
        (["fox/Imgs/0.jpg", "fox/GT/0.png", "owl/Imgs/0.jpg"], "owl/Imgs/0.jpg has no mask"),
        (["GT/a.png"], "No images"),
        (COD10K_FILES, "several splits: .*Test, .*Train"),
    ],
)
def test_ambiguous_or_incomplete_layout_is_rejected(tmp_path, files, message):
    create_files(tmp_path, files)
    with pytest.raises(DataError, match=message):
        find_samples(tmp_path, require_masks=True)


@pytest.mark.parametrize(("image_prefix", "mask_directory"), [("Imgs/", "masks"), ("RGB/", "objects"), ("", "objects")])
def test_explicit_mask_directory_takes_precedence(tmp_path, image_prefix, mask_directory):
    create_files(tmp_path, [f"{image_prefix}clip/a.jpg", "GT/clip/a.png", f"{mask_directory}/clip/a.png"])
    assert find_pairs(tmp_path, tmp_path / mask_directory) == {
        f"{image_prefix}clip/a.jpg": f"{mask_directory}/clip/a.png"
    }


@pytest.mark.parametrize("split", ["train", "test"])
def test_split_is_selected_from_the_root(tmp_path, split):
    create_files(tmp_path / "COD10K-v3", COD10K_FILES)
    name = split.title()
    assert find_pairs(tmp_path / "COD10K-v3", split=split) == {
        f"{name}/Image/{name}-1.jpg": f"{name}/GT_Object/{name}-1.png"
    }
    assert [path.stem for path in find_images(tmp_path, split=split)] == [f"{name}-1"]


def test_validation_split_serves_as_test_split_only_if_there_is_no_other(tmp_path):
    create_files(
        tmp_path,
        [f"{subdirectory}/{split}/a.png" for subdirectory in ("images", "masks") for split in ("training", "val")],
    )
    assert find_pairs(tmp_path, split="test") == {"images/val/a.png": "masks/val/a.png"}
    create_files(tmp_path, ["images/test/a.png"])
    with pytest.raises(DataError, match=r"several splits: .*test, .*training, .*val"):
        find_pairs(tmp_path, split="test")


def test_prediction_paths_cover_every_split(tmp_path):
    create_files(tmp_path, COD10K_FILES)
    paths = find_prediction_paths(tmp_path, tmp_path / "out").values()
    assert get_relative_names(paths, tmp_path / "out") == ["Test/Image/Test-1.png", "Train/Image/Train-1.png"]


def test_symbolic_links_are_followed_once(tmp_path):
    create_files(tmp_path, ["data/Imgs/clips/fox/a.jpg", "data/GT/a.png", "external/b.jpg"])
    symlink_targets = {"loop": ".", "parent": "..", "self": "self", "alias": "clips/fox", "linked": "../../external"}
    for name, target in symlink_targets.items():
        (tmp_path / "data/Imgs" / name).symlink_to(target)
    (tmp_path / "external/back").symlink_to("../data/Imgs")
    images = find_images(tmp_path / "data")
    assert get_relative_names(images, tmp_path / "data/Imgs") == ["clips/fox/a.jpg", "linked/b.jpg"]


def test_images_outside_the_image_directory_log_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    create_files(tmp_path, ["images/a.jpg", "trip/b.jpg"])
    assert find_images(tmp_path) == [tmp_path / "images/a.jpg"]
    assert f"not others such as {tmp_path / 'trip'}" in caplog.text
