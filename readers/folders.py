"""Walk a folder, and read labels from the names of its subfolders: <class>/* or <split>/<class>/*."""

import itertools
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from . import images
from .messages import Refusal, say
from .names import Row, class_name, comparable, split_named

_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_UNDECODABLE = ".heic .heif .hif .avif .jxl .jp2 .svg .psd .dng .cr2 .cr3 .nef .arw .raf .orf .rw2".split()


class Tree:
    """Everything under the folder `root`, except hidden files and the folders of training runs."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.real_paths: dict[str, str] = {}  # every image's path, and that path with links to folders resolved
        self.other_files: list[Path] = []
        self.subfolders: dict[Path, list[Path]] = {}  # for each folder, the folders directly in it
        self.images_under: dict[Path, list[str]] = {}  # for each folder, the images at any depth of it
        self._walk(root, [root.resolve()])

    def image_folders(self, parent: Path) -> list[Path]:
        """The folders directly in `parent` that hold images, at any depth."""
        return [folder for folder in self.subfolders[parent] if self.images_under[folder]]

    def undecodable_images(self) -> list[str]:
        """The files that are pictures by their suffix, but in a format that we cannot decode."""
        return [str(file) for file in self.other_files if comparable(file.suffix) in _UNDECODABLE]

    def _walk(self, folder: Path, ancestors: list[Path]) -> None:
        """Record `folder`. `ancestors` has the real path of every folder from the root down to it."""
        self.subfolders[folder] = []
        self.images_under[folder] = []
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = entry.name.lower()
            if name.startswith((".", "~$")) or name in _SYSTEM_FILES:
                continue
            if entry.is_dir():
                self._add_folder(Path(entry), ancestors)
            elif images.is_image(entry.path):
                self.images_under[folder].append(entry.path)
                self.real_paths[entry.path] = f"{ancestors[-1]}/{entry.name}"
            elif "." not in name and not os.path.exists(entry):  # with no suffix, it was probably a folder
                raise Refusal(f"{entry.path} is a link that leads nowhere, so a class may be missing: fix or remove it")
            else:
                self.other_files.append(Path(entry))

    def _add_folder(self, folder: Path, ancestors: list[Path]) -> None:
        real_path = folder.resolve()
        if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
            self.other_files.append(folder)  # following a link to a parent folder would never end
        elif not _holds_only_runs(folder):
            self._walk(folder, [*ancestors, real_path])
            self.subfolders[folder.parent].append(folder)
            self.images_under[folder.parent] += self.images_under[folder]


def _holds_only_runs(folder: Path) -> bool:
    """Did `train.py` write `folder`, or all the folders in it? With `--data .`, `runs/` lies among the classes."""
    entries = list(os.scandir(folder))
    if any(entry.name.lower().endswith(images.SUFFIXES) for entry in entries):
        return False
    if any(entry.name == ".lock" or entry.name.endswith(("-best.pt", "-last.pt")) for entry in entries):
        return True
    subfolders = [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return bool(subfolders) and all(map(_holds_only_runs, subfolders))


def expand(path: str | Path, keep_undecodable: bool = False) -> list[str]:
    """The images at any depth of the folder `path`. Any other path is returned as it is, to be opened later."""
    files = [str(path)]
    if os.path.isdir(path):
        tree = Tree(Path(path))
        undecodable = tree.undecodable_images() if keep_undecodable else []
        files = [*tree.real_paths, *undecodable] or files
        report_unused(tree, files, tables=[])
    else:
        for note in _page_notes(files):
            say(f"note: {note}")
    return files


# ---- Where the classes are -------------------------------------------------------------------------


def find_top(tree: Tree, has_split_lists: bool) -> Path:
    """The folder that holds the class folders or the split folders. An archive often wraps it in another."""
    top = tree.root
    while True:
        candidates = tree.image_folders(top)
        if has_split_lists and not find_split_folders(tree, top):
            # Beside lists such as train.txt, the classes usually lie in images/ or data/.
            usual = [folder for folder in candidates if comparable(folder.name) in ("images", "data")]
            candidates = [folder for folder in usual if tree.image_folders(folder)] or candidates
        if len(candidates) != 1 or split_named(candidates[0].name):
            return top
        top = candidates[0]


def find_split_folders(tree: Tree, top: Path) -> list[Path]:
    """The folders in `top` that are splits. A name alone does not decide: CIFAR has a class called "train"."""
    folders = tree.image_folders(top)
    named_as_splits = [folder for folder in folders if split_named(folder.name)]
    others = [folder for folder in folders if not split_named(folder.name)]

    if len(named_as_splits) >= 2 and len(named_as_splits) > len(others):
        # As in train/, val/ and test/: the names leave no doubt.
        splits = named_as_splits
    else:
        # Beside bus/ and car/, train/ is a class if it holds only images. If it holds folders, we cannot tell.
        splits = [folder for folder in named_as_splits if tree.image_folders(folder)]
        if splits and others:
            raise Refusal(f"{splits[0]} could be a split, or a class like {others[0]} beside it: rename or move one")
    _refuse_two_folders_for_one_split(splits)
    return splits


def _refuse_two_folders_for_one_split(folders: list[Path]) -> None:
    for one, other in itertools.combinations(folders, 2):
        split = split_named(one.name)
        if split == split_named(other.name):
            raise Refusal(f"both {one} and {other} could be the {split} split: keep one")


def class_rows(tree: Tree, parent: Path, depth: int, split: str = "") -> list[Row]:
    """A row for each image in the class folders, which lie `depth` folders below `parent`."""
    rows = []
    for folder in _folders_at_depth(tree, parent, depth):
        label = class_name(folder.relative_to(parent).as_posix())  # at depth 2, a label is like "Greek/alpha"
        rows += [Row(file, label, split) for file in tree.images_under[folder]]
    return rows


def check_class_folders(tree: Tree, parent: Path, depth: int, tables: Collection[Path]) -> None:
    """Refuse a class folder under `parent` that is empty, or that lies fewer than `depth` folders deep."""
    table_folders = {folder for table in tables for folder in table.parents}
    for level in range(1, depth + 1):
        for folder in _folders_at_depth(tree, parent, level):
            outermost_name = comparable(folder.relative_to(parent).parts[0])
            if folder in table_folders or outermost_name in ("split", "splits"):
                continue  # a folder of lists need not hold images
            if not tree.images_under[folder]:
                raise Refusal(f"the class folder {folder} holds no images that can be decoded: add some, or remove it")
            if level < depth and not tree.image_folders(folder):
                raise Refusal(f"{folder} holds no class folders: lower --class-depth")


def _folders_at_depth(tree: Tree, parent: Path, depth: int) -> list[Path]:
    folders = [parent]
    for _ in range(depth):
        folders = [subfolder for folder in folders for subfolder in tree.subfolders[folder]]
    return folders


def classes_seem_deeper(rows: list[Row]) -> bool:
    """Do the supposed class folders hold only further folders, as Omniglot's alphabets hold its characters?"""
    folders = {(os.path.dirname(os.path.abspath(row.file)), row.label) for row in rows}
    any_image_lies_directly = any(comparable(folder).endswith(comparable(f"/{label}")) for folder, label in folders)
    labels = {row.label for row in rows}
    return not any_image_lies_directly and len(folders) > len(labels)


# ---- What was not read -----------------------------------------------------------------------------


def report_unused(tree: Tree, used: Collection[str], tables: Collection[Path]) -> list[str]:
    """Tell the user about all files but the `used` images and the `tables`. Returns the notes about images."""
    notes, used = _page_notes(used), set(used)
    unused = sorted(tree.real_paths.keys() - used)
    if unused:
        notes.append(f"{len(unused):,} images are in no class or split, and are left out, such as {unused[0]}")
    undecodable = [file for file in tree.undecodable_images() if file not in used]
    if undecodable:
        examples = ", ".join(undecodable[:5])
        notes.append(f"{len(undecodable):,} images cannot be decoded, and are left out (save as JPEG): {examples}")
    for note in notes:
        say(f"note: {note}")

    unread = [file for file in tree.other_files if file not in tables and str(file) not in used]
    kinds = Counter(comparable(file.suffix) or file.name for file in unread)
    if unread:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(10))
        say(f"note: {len(unread):,} other files under {tree.root} are not read: {counts}")
    return notes


def name_unread(tree: Tree, tables: Collection[Path]) -> str:
    """A sentence that names the files that were not read, or "". Labels or a split might lie in one of them."""
    unread = [file for file in tree.other_files if file not in tables]
    if not unread:
        return ""
    # One sheet of labels must not be hidden by a thousand sidecar files, so the rarest kinds come first.
    kinds = Counter(file.suffix for file in unread)
    unread.sort(key=lambda file: (kinds[file.suffix], len(file.parts)))
    names = ", ".join(file.relative_to(tree.root).as_posix() for file in unread[:10])
    others = f" and {len(unread) - 10:,} more" if len(unread) > 10 else ""
    return f". These files were not read, since they are in no layout of docs/data.md: {names}{others}"


def _page_notes(files: Collection[str]) -> list[str]:
    with_pages = list(filter(images.has_several_pages, files))
    if not with_pages:
        return []
    return [
        f"{len(with_pages):,} TIFF files have several pages, and only the first page is read, such as {with_pages[0]}"
    ]
