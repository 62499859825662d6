"""Enrol people in a gallery file for `identify`, or list or remove them.

DIRECTORY has one subdirectory of images per person. The gallery is created if it is missing, and several commands may
write to it at once. An image without a usable face is skipped; the exit status is 1 if that leaves a person out.
"""

import argparse
import sys
from pathlib import Path

from faceverify.commands.common import options
from faceverify.errors import InputError
from faceverify.storage.text_rows import format_row

OUTPUT_ARGUMENTS = ("gallery",)
MAX_PRINTED_NAMES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", type=Path, nargs="*", metavar="DIRECTORY", help="of people; with --name, one person's images")
    add("--gallery", type=Path, required=True, metavar="PATH", help="the gallery file")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--name", help="enrol one person, from image files or directories of them")
    action.add_argument("--remove", nargs="+", action="extend", metavar="NAME", help="delete these people's data")
    action.add_argument("--list", action="store_true", help="print each name and its image count")
    add("--box", type=options.parse_box, metavar="X,Y,W,H", help="with --name and one image: the face to enrol")
    add("--replace", action="store_true", help="replace an enrolled person's images instead of adding to them")
    options.add_verifier_argument(parser, default_description="the gallery's, or for a new one the compact model")
    options.add_device_argument(parser)


def is_replaceable(args: argparse.Namespace, path: Path) -> bool:
    """Return True if `path` is a gallery file, and otherwise raise an InputError with the cause."""
    from faceverify.gallery.store import read_header

    return bool(read_header(path))


def run(args: argparse.Namespace) -> None:
    if args.box and (args.name is None or len(args.sources) != 1 or args.sources[0].is_dir()):
        raise InputError("--box needs --name and exactly one image file")
    if args.list or args.remove:
        if args.sources or args.replace:
            raise InputError("--list and --remove take neither a DIRECTORY nor --replace")
        if args.list:
            _list_identities(args.gallery)
        else:
            _remove_identities(args.gallery, args.remove)
    elif not args.sources:
        raise InputError("expected a DIRECTORY of people, --name with images, --remove or --list")
    else:
        _enroll_sources(args)


def _list_identities(gallery_path: Path) -> None:
    from faceverify.gallery.store import TemplateStore

    index = TemplateStore.load(gallery_path).index
    for name in sorted(index):
        options.print_text(format_row([name, index.get_image_count(name)]))


def _remove_identities(gallery_path: Path, names: list[str]) -> None:
    """Remove all of `names` or none. It needs no model, so it works after the gallery's model is gone."""
    from faceverify.gallery.store import TemplateStore

    store = TemplateStore.load(gallery_path)
    stored_names = set(map(store.resolve_name, names))
    for name in stored_names:
        store.remove_identity(name)
    store.save(gallery_path)
    options.print_text(f"Removed {len(stored_names):,}; {gallery_path} has {len(store.index):,} enrolled.")


def _enroll_sources(args: argparse.Namespace) -> None:
    from caffe.system.atomic_write import create_writable_directory
    from caffe.system.runtime import configure_process
    from faceverify.gallery import Gallery
    from faceverify.gallery.image_groups import list_identity_images
    from faceverify.gallery.store import is_file_present
    from faceverify.images import list_images
    from faceverify.verifier import FaceRegion, Verifier

    paths_by_name: dict[str, list[Path]] = {}
    for source in args.sources:
        if not source.exists():  # skipping it could make --replace discard a person's images
            raise InputError(f"{source}: No such file or directory")
        if args.name is not None:
            paths = [source / image for image in list_images(source)] if source.is_dir() else [source]
            paths_by_name.setdefault(args.name, []).extend(paths)
            continue
        try:
            for name, paths in list_identity_images(source).items():
                paths_by_name.setdefault(name, []).extend(paths)
        except InputError as error:
            raise InputError(f"{error}. For one person's images, pass --name") from None
    create_writable_directory(args.gallery.resolve().parent)
    configure_process()
    if is_file_present(args.gallery):
        gallery = Gallery.load(args.gallery, args.verifier and Verifier.load(args.verifier, args.device), args.device)
    else:
        gallery = Gallery(Verifier.load(args.verifier, args.device))
    regions_by_name = {args.name: [FaceRegion(args.sources[0], args.box)]} if args.box else None
    summary = gallery.enroll_many(regions_by_name or paths_by_name, replace=args.replace)
    for message in summary.errors:
        print(f"Skipped: {message}", file=sys.stderr)
    missing_names = [name for name, count in summary.image_counts.items() if not count]
    if enrolled_count := len(summary.image_counts) - len(missing_names):
        gallery.save(args.gallery)
        counts = f"{enrolled_count:,} from {sum(summary.image_counts.values()):,} image(s)"
        options.print_text(f"Enrolled {counts}; {args.gallery} has {len(gallery):,} enrolled.")
    if missing_names:
        examples = ", ".join(map(repr, missing_names[:MAX_PRINTED_NAMES]))
        raise InputError(f"{len(missing_names):,} not enrolled, for lack of an image with a usable face: {examples}")
