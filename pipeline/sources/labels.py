"""Where a source's labels come from: numbers stored with the images, class folders, ImageNet's names, or nowhere."""

import os
from dataclasses import replace

from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.sources import imagenet
from pipeline.sources.source import NO_LABEL, Entry, PackedSource, Source
from pipeline.sources.splits import not_classes, split_of

MOST_CLASSES = 1_000_000
Labelled = tuple[list[int], list[str]]
"""Each image's label, and the names of the classes."""


def with_labels(source: Source, location: Location, file: Location | None) -> Source:
    entries = source.entries
    if file or not (source.has_stored_labels or _has_class_folders(entries)):
        labels, classes = _by_name(source, location, file)
    else:
        labels, classes = _stored(source, location) if source.has_stored_labels else _by_folder(entries, location)
    labelled = [
        Entry(entry.name, label, entry.size, entry.modified_ns) for entry, label in zip(entries, labels, strict=True)
    ]
    return replace(source, entries=labelled, classes=classes)


def _has_class_folders(entries: list[Entry]) -> bool:
    """One folder around ImageNet's files of several classes only wraps them."""
    first, last = entries[0], entries[-1]
    wnids = [imagenet.TRAINING_NAME.match(_stem(entry)) for entry in (first, last)]
    are_mixed = imagenet.VALIDATION_NAME.match(_stem(first)) or len({wnid[0] for wnid in wnids if wnid}) > 1
    folder, last_folder = (entry.name.rpartition("/")[0] for entry in (first, last))
    if are_mixed and folder == last_folder and folder and folder not in imagenet.labels():
        return False
    return any("/" in entry.name for entry in entries)


def _stored(source: Source, location: Location) -> Labelled:
    labels = [entry.label for entry in source.entries]
    if min(labels) == NO_LABEL:
        raise UserError(f"In {location}, {source.entries[labels.index(NO_LABEL)].name} has no label, but others have.")
    if max(labels) >= (len(source.classes) or MOST_CLASSES):
        raise UserError(f"{location} has the label {max(labels):,}. Labels must count the classes from 0.")
    if len(source.classes) in (0, len(imagenet.classes())) and _are_imagenets(source.entries):
        return labels, list(imagenet.classes().values())
    return labels, source.classes or [str(label) for label in range(max(labels) + 1)]


def _are_imagenets(entries: list[Entry]) -> bool:
    """Subsets such as ImageNet-100 keep the files' names, but number their classes afresh."""
    wnids, labels = list(imagenet.classes()), {entry.label for entry in entries}
    if max(labels) >= len(wnids):
        return False
    if imagenet.VALIDATION_NAME.match(_stem(entries[0])):  # these names say nothing of the class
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
    return [0] * len(names), ["unlabelled"]


def _by_folder(entries: list[Entry], location: Location) -> Labelled:
    """Labels follow the sorted names, but folders named by ImageNet's wnids keep their true labels, 0 to 999."""
    folders = [entry.name.partition("/")[0] if "/" in entry.name else "" for entry in entries]
    groups: dict[str, list[Entry]] = {}
    for folder, entry in zip(folders, entries, strict=True):
        groups.setdefault(folder, []).append(entry)
    _check_layout(location, groups)
    others = [name for name in groups if name not in imagenet.labels()]
    if not others:
        return [imagenet.labels()[folder] for folder in folders], list(imagenet.classes().values())
    if len(others) < len(groups) / 2:  # renumbering would shift ImageNet's labels without a word
        raise UserError(f"Most folders are ImageNet classes, but `{others[0]}` is not one. Move it out of the source.")
    labels = {name: label for label, name in enumerate(groups)}
    return [labels[folder] for folder in folders], [os.fsencode(name).decode(errors="replace") for name in groups]


def _check_layout(location: Location, groups: dict[str, list[Entry]]) -> None:
    """A source given one level too high would otherwise be encoded with wrong labels."""
    if "" in groups:
        raise UserError(
            f"{location / groups[''][0].name} is in no class folder, but other images are. "
            "Give the folder that holds one folder for each class, with every image inside one of them."
        )
    nested = [name for name, group in groups.items() if _has_several_folders(group)]
    named = [name for name in groups if split_of(name)]
    splits = named if len(set(map(split_of, named))) > 1 else [name for name in named if name in nested]
    if splits and 2 * len(splits) >= len(groups):
        raise not_classes(location, splits)
    if len(groups) == 1 and nested:
        raise UserError(
            f"{location} holds one folder, which holds several. If those are the classes, give {location / nested[0]}. "
            "If all its images are of one class, move them out of their subfolders."
        )


def _has_several_folders(group: list[Entry]) -> bool:
    """The entries are sorted, so the first and the last tell."""
    first, last = (entry.name.split("/") for entry in (group[0], group[-1]))
    return len(first) > 2 and len(last) > 2 and first[1] != last[1]
