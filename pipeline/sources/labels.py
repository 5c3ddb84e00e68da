"""Label a source's images from their metadata, their class folders or ImageNet's file names, or as a single class."""

import os
import re
from dataclasses import replace

from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.settings.images import Labelling
from pipeline.settings.splits import split_of
from pipeline.sources import imagenet
from pipeline.sources.fields import Fields
from pipeline.sources.source import NO_LABEL, Entry, PackedSource, Source
from pipeline.sources.splits import not_classes

MOST_CLASSES = 1_000_000
_MIN_CAPTION_ROWS = 4
_NO_CLASS = "unlabelled"
_STORAGE_FOLDER = re.compile(r"(part|shard|chunk|batch|split|vol|volume|images?|data)[-_ ]?\d+|\d+-\d+", re.IGNORECASE)
_STORED_BY_HASH = re.compile(r"[0-9a-f]{2}/(.*/)?[0-9a-f]{16,}\.")
_RUNS_OF_FILES = (100, 1000, 10_000, 100_000)
Labelled = tuple[list[int], list[str]]
"""The label of each image, and the class names."""


def with_labels(source: Source, location: Location, asked: Labelling, fields: Fields) -> Source:
    if asked.unlabelled:
        return unlabelled(source)
    if asked.class_folders:
        labels, classes = _by_folder(source.entries, location)
    elif asked.labels:
        labels, classes = _by_name(source, location, asked.labels)
    elif any(entry.label != NO_LABEL for entry in source.entries):
        if asked.label_column not in (None, "cls"):
            raise UserError(f"The labels of {location} are in its .cls files. Leave --label-column out.")
        labels, classes = _numbered(source.entries, [], location)
    else:
        labels, classes = _recorded_or_implied(source, location, asked.label_column, fields)
    return replace(source, entries=_labelled(source.entries, labels), classes=classes)


def unlabelled(source: Source) -> Source:
    return replace(source, entries=_labelled(source.entries, [0] * len(source.entries)), classes=[_NO_CLASS])


def _labelled(entries: list[Entry], labels: list[int]) -> list[Entry]:
    return [Entry(entry.name, label, entry.size, entry.version) for entry, label in zip(entries, labels, strict=True)]


def _recorded_or_implied(source: Source, location: Location, asked: str | None, fields: Fields) -> Labelled:
    if fields.problem:
        raise UserError(fields.problem)
    entries, has_folders = source.entries, _has_class_folders(source.entries)
    if column := fields.label_column(asked):
        values = fields.labels(column)
        say(f"Taking the labels from `{column}` in {fields.place}.")
        if any(isinstance(value, str) for value in values):
            if not asked and len(values) >= _MIN_CAPTION_ROWS and len(set(values)) == len(values):
                raise UserError(
                    f"Every image of {location} has a `{column}` of its own, as if it were a caption. "
                    f"Give --unlabelled, or --label-column {column} if those are the classes."
                )
            return _named(entries, values, location)
        numbers = [max(int(value), NO_LABEL) if value is not None else NO_LABEL for value in values]
        if max(numbers) > NO_LABEL:
            return _numbered(_labelled(entries, numbers), fields.class_names.get(column, []), location)
        return _by_name(source, location, None)
    # If there are class folders, sidecar files are taken to be other annotations and not labels.
    if not (has_folders and fields.from_sidecars) and (possible := fields.possible_labels()):
        raise UserError(
            f"It is not clear where the labels of {location} are: they may be in {' or '.join(possible[:5])}. "
            f"Give --label-column {possible[0]}{', --class-folders' * has_folders} or --unlabelled."
        )
    if not has_folders:
        return _by_name(source, location, None)
    if _are_shard_folders(entries):
        raise UserError(
            f"The folders of {location}, such as {entries[-1].name.partition('/')[0]}, seem only to share out "
            "its files. Give --unlabelled if so, or --class-folders if they are classes."
        )
    return _by_folder(entries, location)


def _are_shard_folders(entries: list[Entry]) -> bool:
    """Return whether the folders only shard the files: part0/, a hash prefix, or a range as in 01000/01234.png."""
    folders = {entry.name.partition("/")[0] for entry in entries}
    if len(folders) > 1 and all(_STORED_BY_HASH.match(entry.name) for entry in entries):
        return True
    if len(folders) < 2 or not all(map(str.isdecimal, folders)):
        return len(folders) > 1 and all(map(_STORAGE_FOLDER.fullmatch, folders))
    numbered = ((entry.name.partition("/")[0], re.search(r"\d+$", _stem(entry))) for entry in entries)
    pairs = [(int(folder), int(found[0])) for folder, found in numbered if found]
    return len(pairs) == len(entries) and any(
        all(folder in (number // run, number - number % run) for folder, number in pairs) for run in _RUNS_OF_FILES
    )


def _named(entries: list[Entry], values: list, location: Location) -> Labelled:
    if None in values:
        raise _lacks_a_label(entries[values.index(None)], location)
    if set(values) <= imagenet.labels().keys():
        return [imagenet.labels()[value] for value in values], list(imagenet.classes().values())
    labels = {name: label for label, name in enumerate(sorted(set(values)))}
    return [labels[value] for value in values], list(labels)


def _lacks_a_label(entry: Entry, location: Location) -> UserError:
    return UserError(
        f"In {location}, {entry.name} has no label, or -1, but others have one. Give it one, or give --unlabelled."
    )


def _has_class_folders(entries: list[Entry]) -> bool:
    """Return whether images are in class folders. One folder of ImageNet files from several classes is not one."""
    first, last = entries[0], entries[-1]
    wnids = [imagenet.TRAINING_NAME.match(_stem(entry)) for entry in (first, last)]
    are_mixed = imagenet.VALIDATION_NAME.match(_stem(first)) or len({wnid[0] for wnid in wnids if wnid}) > 1
    folder, last_folder = (entry.name.rpartition("/")[0] for entry in (first, last))
    if are_mixed and folder == last_folder and folder and folder not in imagenet.labels():
        return False
    return any("/" in entry.name for entry in entries)


def _numbered(entries: list[Entry], names: list[str], location: Location) -> Labelled:
    labels = [entry.label for entry in entries]
    if min(labels) == NO_LABEL:
        raise _lacks_a_label(entries[labels.index(NO_LABEL)], location)
    if max(labels) >= (len(names) or MOST_CLASSES):
        raise UserError(f"{location} has the label {max(labels):,}. Labels must count the classes from 0.")
    if len(names) in (0, len(imagenet.classes())) and _are_imagenets(entries):
        return labels, list(imagenet.classes().values())
    return labels, names or [str(label) for label in range(max(labels) + 1)]


def _are_imagenets(entries: list[Entry]) -> bool:
    """Return whether the labels are ImageNet's. Subsets such as ImageNet-100 keep file names but renumber classes."""
    wnids, labels = list(imagenet.classes()), {entry.label for entry in entries}
    if max(labels) >= len(wnids):
        return False
    if imagenet.VALIDATION_NAME.match(_stem(entries[0])):  # validation file names do not include the class
        return len(labels) == len(wnids) or len(labels) <= max(labels)
    return all(_stem(entry).startswith(wnids[entry.label]) for entry in entries)


def _stem(entry: Entry) -> str:
    return entry.name.rpartition("/")[2].partition(".")[0]


def _by_name(source: Source, location: Location, file: Location | None) -> Labelled:
    names, classes = list(map(_stem, source.entries)), list(imagenet.classes().values())
    if file or any(map(imagenet.VALIDATION_NAME.fullmatch, names)):
        archives = source.files if isinstance(source, PackedSource) else []
        file = file or imagenet.find_validation_labels(location, archives)
        known = imagenet.validation_labels(file)
        if unknown := [name for name in names if name not in known]:
            raise UserError(f"{file} has no label for {unknown[0]}, which is in {location}.")
        return [known[name] for name in names], classes
    if all(imagenet.TRAINING_NAME.match(name) and name[:9] in imagenet.labels() for name in names):
        return [imagenet.labels()[name[:9]] for name in names], classes
    say(f"{location} has no class folders or labels, so all its images are of one class.")
    return [0] * len(names), [_NO_CLASS]


def _by_folder(entries: list[Entry], location: Location) -> Labelled:
    """Number the class folders in sorted order. Folders named by ImageNet wnids keep their true labels, 0 to 999."""
    folders = [entry.name.partition("/")[0] if "/" in entry.name else "" for entry in entries]
    groups: dict[str, list[Entry]] = {}
    for folder, entry in zip(folders, entries, strict=True):
        groups.setdefault(folder, []).append(entry)
    _check_layout(location, groups)
    others = [name for name in groups if name not in imagenet.labels()]
    if not others:
        return [imagenet.labels()[folder] for folder in folders], list(imagenet.classes().values())
    if len(others) < len(groups) / 2:  # renumbering would silently shift ImageNet's labels
        raise UserError(f"Most folders are ImageNet classes, but `{others[0]}` is not one. Move it out of the source.")
    labels = {name: label for label, name in enumerate(groups)}
    return [labels[folder] for folder in folders], [os.fsencode(name).decode(errors="replace") for name in groups]


def _check_layout(location: Location, groups: dict[str, list[Entry]]) -> None:
    """Reject a source path that is one level too high, which would otherwise be encoded with wrong labels."""
    if "" in groups:
        raise UserError(
            f"{location / groups[''][0].name} is in no class folder, but other images are. "
            "Give the folder that holds one folder for each class, with every image in one of them, or --unlabelled."
        )
    nested = [name for name, group in groups.items() if _has_several_folders(group)]
    named = [name for name in groups if split_of(name)]
    splits = named if len(set(map(split_of, named))) > 1 else [name for name in named if name in nested]
    if splits and 2 * len(splits) >= len(groups):
        raise not_classes(location, splits)
    if len(groups) == 1 and nested:
        raise UserError(
            f"{location} holds one folder, which holds several. If those are the classes, give {location / nested[0]}. "
            "If all its images are of one class, give --unlabelled."
        )


def _has_several_folders(group: list[Entry]) -> bool:
    """Return whether a class has several subfolders. Entries are sorted, so the first and last are enough to tell."""
    first, last = (entry.name.split("/") for entry in (group[0], group[-1]))
    return len(first) > 2 and len(last) > 2 and first[1] != last[1]
