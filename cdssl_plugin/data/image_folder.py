"""The image files in a directory tree, and the classes and groups that its subdirectories name."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cdssl_plugin.data.file_types import (
    IMAGE_EXTENSIONS,
    get_unsupported_format_hint,
    has_image_extension,
)
from cdssl_plugin.errors import UserError
from cdssl_plugin.utils.logging import logger

TRAIN_WORDS = frozenset({"train", "training", "trainval"})
TEST_WORDS = frozenset({"test", "testing", "val", "valid", "validation", "eval", "dev"})

_IGNORED_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
# Each image that the commands write, and the file that is always in the same directory.
_OUTPUT_IMAGES = {"views.png": "args.json", "radar.png": "study.db"}
_MAX_LISTED_EXTENSIONS = 10
_MAX_SPLIT_DIRECTORIES = 5
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# A split name that is joined to another word, as in "trainset" or "testimages".
_JOINED_SPLIT_PATTERN = re.compile(
    rf"({'|'.join(sorted(TRAIN_WORDS | TEST_WORDS))})(sets?|data|dataset|images?|imgs?|\d+)"
)
_IMAGE_WORDS = frozenset({"image", "img", "frame", "input", "photo", "rgb", "raw", "original"})
_MASK_WORDS = frozenset(
    {"mask", "label", "annotation", "ann", "gt", "groundtruth", "truth", "target"}
    | {"seg", "segmentation", "trimap", "depth"}
)
_NO_LABELS_HINT = "or data.no_labels=true to train on all images without labels"


def split_words(name: str) -> list[str]:
    """Split a name such as "TrainImages", "trainimages" or "train_images" into lowercase words."""
    words: list[str] = []
    for word in map(str.lower, _WORD_PATTERN.findall(name)):
        match = _JOINED_SPLIT_PATTERN.fullmatch(word)
        words += match.groups() if match else [word]
    return words


def _walk_files(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files below `directory` in sorted order, and follow symbolic links."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # A symbolic link forms a cycle.
        return
    entries = {entry.name: entry for entry in os.scandir(directory)}
    for name, entry in sorted(entries.items()):
        if name.startswith(".") or name in _IGNORED_NAMES or _OUTPUT_IMAGES.get(name) in entries:
            continue
        if entry.is_dir():
            yield from _walk_files(entry.path, (*ancestors, real_path))
        else:
            yield entry.path


def _describe_missing_images(root: str, other_paths: list[str]) -> str:
    absolute_root = os.path.abspath(root)
    for path in other_paths:
        if path.lower().endswith(".npy"):
            return (
                f"{absolute_root} contains .npy files and no image files. Pass one .npy file of "
                "all images, or from Python a list of .npy files with one image each"
            )
        if hint := get_unsupported_format_hint(path):
            return f"{absolute_root} contains files such as {os.path.basename(path)}: {hint}"
    problem = "contains no images" if os.path.isdir(root) else "does not exist"
    return f"{absolute_root} {problem}; expected files ending in {', '.join(IMAGE_EXTENSIONS)}"


def _find_split_directories(names: list[str]) -> tuple[str, str] | None:
    """Return the names of a training directory and a test directory, if there are such."""
    words = {name: set(split_words(name)) for name in names}
    train_names = [name for name in names if words[name] & TRAIN_WORDS]
    test_names = [name for name in names if words[name] & TEST_WORDS and name not in train_names]
    for train_name in train_names:
        for test_name in test_names:
            # Many classes may include "freight_train" and "test_tube".
            is_same_name = words[train_name] - TRAIN_WORDS == words[test_name] - TEST_WORDS
            if is_same_name or len(names) <= _MAX_SPLIT_DIRECTORIES:
                return train_name, test_name
    if len(names) > 1 and all(words[name] and words[name] <= TEST_WORDS for name in names):
        return names[-1], names[0]
    return None


def raise_if_split_names(classes: Iterable[object]) -> None:
    """Reject classes from a table or a Dataset that are all names of splits."""
    names = sorted(str(name) for name in classes if name is not None)
    split_name_words = TRAIN_WORDS | TEST_WORDS
    are_split_names = all(split_name_words.intersection(split_words(name)) for name in names)
    if are_split_names and _find_split_directories(names):
        raise UserError(
            f"labels: {names} are splits, not classes. Pass the training images as data and the "
            f"test images as val_data, each with its classes, {_NO_LABELS_HINT}"
        )


def _find_mask_directories(names: list[str]) -> tuple[str, str] | None:
    """Return the names of a directory of images and one of their masks, if there are such."""
    words = {name: {word.removesuffix("s") for word in split_words(name)} for name in names}
    mask_names = [name for name in names if words[name] & _MASK_WORDS]
    image_names = [name for name in names if words[name] & _IMAGE_WORDS and name not in mask_names]
    if image_names and mask_names and len(names) <= _MAX_SPLIT_DIRECTORIES:
        return image_names[0], mask_names[0]
    return None


@dataclass(frozen=True)
class ImageFolder:
    """The images in a directory tree.

    Attributes:
        root: The directory.
        paths: Every image at any depth, sorted by path component. Each begins with `root`.
        group_level: The level of the subdirectories that name groups, from 1.
        has_classes: Whether subdirectories name the classes. False if labels were given.
    """

    root: str
    paths: list[str]
    group_level: int | None = None
    has_classes: bool = True

    @classmethod
    def scan(cls, directory: str | os.PathLike, group_level: int | None = None) -> "ImageFolder":
        """List the images below `directory`, and log how many other files it contains."""
        root = str(Path(directory).expanduser())
        paths: list[str] = []
        other_paths: list[str] = []
        for path in _walk_files(root) if os.path.isdir(root) else ():
            (paths if has_image_extension(path) else other_paths).append(path)
        if not paths:
            raise UserError(_describe_missing_images(root, other_paths))
        if other_paths:
            extension_counts = Counter(
                os.path.splitext(path)[1].lower() or "without an extension" for path in other_paths
            )
            summary = ", ".join(
                f"{count:,} {extension}"
                for extension, count in extension_counts.most_common(_MAX_LISTED_EXTENSIONS)
            )
            logger.warning("skipping files in %s that are not images: %s", root, summary)
        return cls(root, paths, group_level)

    def get_relative_paths(self) -> list[str]:
        """Return the path of each image relative to `root`."""
        return [path[len(self.root) :].lstrip(os.sep) for path in self.paths]

    def _get_directory_names(self, level: int) -> list[str | None]:
        """Return each image's subdirectory at `level`, or None for an image above that level."""
        split_paths = (path.split(os.sep, level) for path in self.get_relative_paths())
        # macOS stores accented letters in decomposed form.
        return [
            unicodedata.normalize("NFC", parts[level - 1]) if len(parts) > level else None
            for parts in split_paths
        ]

    def get_class_names(self) -> list[str | None]:
        """Return each image's class: its first subdirectory that does not name its group."""
        return self._get_directory_names(2 if self.group_level == 1 else 1)

    def get_group_names(self) -> list[str | None] | None:
        """Return each image's subdirectory at `group_level`, or None if no image has one."""
        if self.group_level is None:
            return None
        names = self._get_directory_names(self.group_level)
        return names if any(names) else None

    def _list_subdirectories(self) -> dict[str, list[str]]:
        """Return the sorted names of the subdirectories with images, by their parent's path."""
        subdirectories = defaultdict(set)
        for directory in {path.rpartition(os.sep)[0] for path in self.get_relative_paths()}:
            parent = self.root
            for name in directory.split(os.sep) if directory else ():
                subdirectories[parent].add(name)
                parent = os.path.join(parent, name)
        return {parent: sorted(names) for parent, names in sorted(subdirectories.items())}

    def raise_if_not_class_directories(self) -> None:
        """Reject subdirectories that are splits, masks or a wrapper, and not classes."""
        if not self.has_classes:
            return
        subdirectories = self._list_subdirectories()
        parent = self.root
        while len(subdirectories.get(parent, ())) == 1:
            parent = os.path.join(parent, subdirectories[parent][0])
        names = subdirectories.get(parent, [])
        if split_names := _find_split_directories(names):
            train_path, test_path = (os.path.join(parent, name) for name in split_names)
            raise UserError(
                f"the subdirectories of {parent} are splits, not classes. Use "
                f"data.train_path={train_path} data.val_path={test_path}, {_NO_LABELS_HINT}"
            )
        for directory, subdirectory_names in subdirectories.items():
            if mask_names := _find_mask_directories(subdirectory_names):
                image_path, mask_path = (os.path.join(directory, name) for name in mask_names)
                fix = f"Use data.train_path={image_path}"
                if directory != parent:
                    fix = f"From Python, pass only the files in the {mask_names[0]} directories"
                raise UserError(
                    f"{mask_path} appears to hold the masks of {image_path}, and would be read "
                    f"as images. {fix}, {_NO_LABELS_HINT}. If both are classes, rename one"
                )
        if names and parent != self.root:
            raise UserError(
                f"{self.root} has only one subdirectory, so its images would have one class. Use "
                f"data.train_path={parent} to read the classes inside it, {_NO_LABELS_HINT}"
            )
