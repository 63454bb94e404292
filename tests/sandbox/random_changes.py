"""Makes seeded random changes in a folder, and prints what came of each and what is left."""

import os
import random
import sys
from pathlib import Path

_NAMES = "abc"


def _path(rng):
    parts = rng.choices([*_NAMES * 4, "."], k=rng.choice([1, 1, 2, 2, 3]))
    return "/".join([*parts[:-1], rng.choice(_NAMES)])


def _append(path):
    with Path(path).open("a") as file:
        return file.write("more")


def _changes(rng):
    path, other = _path(rng), _path(rng)
    return {
        "write": lambda: Path(path).write_text(other),
        "append": lambda: _append(path),
        "create": lambda: Path(path).touch(exist_ok=False),
        "mkdir": lambda: Path(path).mkdir(),
        "mkdir again": lambda: Path(other).mkdir(),
        "symlink": lambda: Path(path).symlink_to(other),
        "unlink": lambda: Path(path).unlink(),
        "rmdir": lambda: Path(path).rmdir(),
        "rename": lambda: os.rename(path, other),  # noqa: PTH104
        "truncate": lambda: os.truncate(path, 1),
        "read": lambda: Path(path).read_text(),
        "list": lambda: sorted(each.name for each in Path(path).iterdir()),
    }


def _contents(folder):
    for path in sorted(folder.iterdir()):
        if path.is_symlink():
            yield str(path), "link", str(path.readlink())
        elif path.is_dir():
            yield str(path), list(_contents(path))
        else:
            yield str(path), path.read_text()


def main(root, seed):
    for folder in sorted(Path(root).absolute().iterdir()):
        os.chdir(folder)
        rng = random.Random(f"{seed} {folder.name}")
        for _ in range(60):
            name, change = rng.choice(list(_changes(rng).items()))
            try:
                print(folder.name, name, change())
            except OSError as error:
                print(folder.name, name, "fails", type(error).__name__)
        print(list(_contents(Path())))


if __name__ == "__main__":
    main(*sys.argv[1:])
