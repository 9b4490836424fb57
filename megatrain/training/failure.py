"""Making the cause of a failure, and not its echoes on other ranks, the last word."""

import logging
import traceback
from contextlib import suppress

import torch

from megatrain.distributed.agreement import PeerFailure, Ranks, describe
from megatrain.errors import UserError
from megatrain.monitor.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LOST_CONTACT = (
    "closed by peer",
    "reset by peer",
    "Broken pipe",
    "Timed out waiting",
    "remote process exited",
)


class RunFailed(Exception):
    """A failure that isn't the user's mistake. Its traceback is in `train.log` and has been shown."""


class LostContact(RunFailed):
    """Another rank is gone without a word. It may have been the one that speaks for this host."""


def record_failure(
    error: Exception, folder: RunFolder, ranks: Ranks, step: int, advice: str = ""
) -> Exception:
    """Write the status, and give the exception to end this rank with. It needs no other rank.

    A rank that fails alone writes before it exits, and the others only notice when it has.
    """
    earlier = folder.status()
    if _is_lost_contact(error) and earlier.get("status") == "failed":
        return RunFailed(earlier["reason"])
    reason = describe(error)
    if _is_lost_contact(error):
        reason = (
            f"lost contact with another rank, which died or took longer than distributed.timeout: {error}"
        )
    elif not isinstance(error, UserError | PeerFailure):
        reason = f"rank {ranks.rank}: {reason}" if ranks.size > 1 else reason
        traceback.print_exception(error)
        with suppress(OSError), (folder.path / "train.log").open("a") as log:
            traceback.print_exception(error, file=log)
    reason = f"{reason}\n{advice}" if advice else reason
    logger.error("%s", reason, extra={"file_only": True})
    with suppress(UserError):
        folder.write_status("failed", step, reason)
    if _is_lost_contact(error):
        return LostContact(reason)
    return error if isinstance(error, UserError) else RunFailed(reason)


def _is_lost_contact(error: Exception) -> bool:
    is_backend_error = isinstance(error, torch.distributed.DistError)
    return is_backend_error or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _LOST_CONTACT)
    )
