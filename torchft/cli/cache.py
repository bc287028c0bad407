"""`torchft cache`: list the tokenized datasets, and prune them."""

import argparse
import time

from torchft.cli.options import refuse_overrides
from torchft.errors import StorageError, UserError, printable
from torchft.launcher import exit_codes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dir", metavar="DIR", help="a run's data.cache_dir. Default: the default of that key"
    )
    parser.add_argument(
        "--prune",
        metavar="DAYS",
        type=float,
        nargs="?",
        const=0.0,
        help="delete those unused for DAYS, or all",
    )


def run(args: argparse.Namespace) -> int:
    from rich.filesize import decimal

    from torchft.data.cache import cache_root, list_cache

    refuse_overrides(args)
    if args.prune is not None and not args.prune >= 0:
        raise UserError("--prune takes a number of days, 0 or more")
    kept = freed = 0
    for entry in list_cache(args.dir):
        stale = args.prune is not None and time.time() - entry.last_used >= args.prune * 86400
        try:
            removed = stale and entry.remove()
        except OSError as error:
            raise StorageError(f"cannot delete {entry.folder}: {error.strerror}") from None
        kept, freed = kept + entry.size * (not removed), freed + entry.size * removed
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        names = [*map(printable, entry.sources[:2])] + ["..."] * (len(entry.sources) > 2)
        sources = ", ".join(names) or "(old or unfinished)"
        print(f"{entry.folder.name[:8]}  {used}  {decimal(entry.size):>9}  {sources}{'  deleted' * removed}")
    root = printable(str(cache_root(args.dir)))
    print(f"{root} holds {decimal(kept)}" + (f"; {decimal(freed)} deleted" if freed else ""))
    return exit_codes.FINISHED
