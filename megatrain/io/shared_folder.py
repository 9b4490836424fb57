"""Which ranks see the same folder under one path. Hosts may share a file system, or each have its own."""

import secrets
from pathlib import Path

from megatrain.distributed.agreement import Ranks
from megatrain.io.storage import storage_errors


def ranks_sharing(folder: Path, ranks: Ranks) -> list[int]:
    """Collective. The ranks that see this rank's folder, in order. It is made where it is missing."""
    if ranks.size == 1:
        return [0]
    prefix = f".probe-{ranks.broadcast(secrets.token_hex(8))}-"
    own, errors = folder / f"{prefix}{ranks.rank}", f"write to {folder}"

    def mark() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own.touch()

    try:
        with ranks.together(), storage_errors(errors):
            if ranks.is_first:
                mark()
        # Asking for a new name goes past a network file system's cache, which a listing doesn't.
        with ranks.together(), storage_errors(errors):
            if not (sees_first := (folder / f"{prefix}0").exists()):
                mark()
        marks = [] if sees_first else folder.glob(f"{prefix}*")
        first = min((int(path.name.removeprefix(prefix)) for path in marks), default=0)
        return [rank for rank, (other,) in enumerate(ranks.gather_integers([first])) if other == first]
    finally:
        if own.exists():
            own.unlink()
