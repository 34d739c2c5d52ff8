"""Alignment of a separate test set with the classes and groups of the training set."""

from collections.abc import Mapping
from dataclasses import replace

from cdssl_plugin.data.annotations import AmbiguousFileError, FileAnnotations
from cdssl_plugin.data.labels import Label, validate_labels
from cdssl_plugin.data.sources import ImageSource
from cdssl_plugin.data.torch_datasets import collect_class_lists


def _look_up_test_files(
    lookup: FileAnnotations | None, test: ImageSource, train: ImageSource
) -> list[Label] | None:
    """Return the value of each test file in the training set's `lookup`, if it lists any."""
    if lookup is None or (test_paths := test.get_paths()) is None:
        return None
    # Matching both sets at once keeps test/1.png from taking the value of train/1.png.
    try:
        values = lookup.match([*test_paths, *(train.get_paths() or ())])
    except AmbiguousFileError:
        if test.labels is None or any(label is not None for label in test.labels):
            return None  # The test set has labels of its own.
        raise
    test_values = [values.get(index) for index in range(len(test_paths))]
    return test_values if any(value is not None for value in test_values) else None


def _build_class_map(train: ImageSource) -> dict[Label, Label]:
    """Return the training label for each class name."""
    class_lists = collect_class_lists(train.items)
    class_map: dict[Label, Label]
    if train.labels is not None:
        class_map = {label: label for label in train.labels if label is not None}
    elif len(class_lists) == 1:
        class_map = {name: index for index, name in enumerate(class_lists.pop())}
    else:
        class_map = {name: name for names in class_lists for name in names}
    # A directory named "3" is the class 3.
    return {**{str(name): label for name, label in class_map.items()}, **class_map}


def _translate_label(label: Label, class_map: Mapping[Label, Label], keep_integer: bool) -> Label:
    if label is None or (keep_integer and isinstance(label, int)):
        return label
    return class_map.get(label, class_map.get(str(label), label))


def align_test_source(test: ImageSource, train: ImageSource) -> ImageSource:
    """Return `test` with the labels that `train` uses for the same classes.

    Classes are matched by name. The labels and groups that `train` looked up by file name also
    apply to the test files that they list.
    """
    if test.groups is None:
        test = replace(test, groups=_look_up_test_files(train.group_lookup, test, train))
    may_look_up_labels = test.labels is None or test.has_class_directories
    if may_look_up_labels and (labels := _look_up_test_files(train.label_lookup, test, train)):
        test = replace(test, labels=validate_labels(labels))

    class_map = _build_class_map(train)
    # The targets of a training Dataset index its `.classes`, and so do integer test labels.
    has_index_targets = train.labels is None
    if test.labels is not None:
        labels = [_translate_label(label, class_map, has_index_targets) for label in test.labels]
        return replace(test, labels=labels)
    test_names = {name for names in collect_class_lists(test.items) for name in names}
    has_class_names = has_index_targets or any(isinstance(name, str) for name in class_map.values())
    if test_names and class_map and (has_class_names or test_names & class_map.keys()):
        return replace(test, class_map=class_map)
    return test
