"""Holds a run folder for the length of a command."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ttrl.errors import CannotWork, UserError
from ttrl.processes import from_main
from ttrl.runs import files, trust
from ttrl.runs.folder import RunFolder
from ttrl.runs.state import Identity

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(path: Path, identity: Identity, resume: bool, resumable: bool = True) -> Iterator[RunFolder]:
    """Hold the folder, and say how to go on if the run is cut short."""
    owned: list[RunFolder] = []

    def claim() -> Any:
        try:
            owned.append(RunFolder.claim(path, identity, resume))
        except OSError as error:
            raise UserError(
                f"Could not write to {path} ({error.strerror}). Free some space, or choose another --output."
            ) from None
        return owned[0].state

    state = from_main(claim)
    run = owned[0] if owned else RunFolder(path, state)
    again = "".join(f" --{name} ..." for name in trust.risky(identity.settings))
    advice = f"Continue with: ttrl {identity.command} --output {path} --resume{again}" if resumable else "Run it again."
    try:
        yield run
    except BaseException as error:
        is_kept = resumable and run.holds_work and not isinstance(error, CannotWork)
        if not resumable or (isinstance(error, UserError) and not is_kept):
            run.discard()
        if isinstance(error, UserError):
            with contextlib.suppress(OSError):
                run.write(files.STOPPED, f"{error}\n")
            if is_kept:
                raise UserError(f"{error}\nWhat was done is saved. {advice}") from error
        if isinstance(error, KeyboardInterrupt):
            logger.warning("Interrupted. %s", advice)
        if _is_disk_full(error):
            raise UserError(f"Could not write to {path} ({error}). Free some space. {advice}") from error
        raise
    finally:
        run.release()


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # safetensors and torch.save raise errors of their own.
    return any(
        sign in str(error) for sign in ("No space left", "File too large", "file write failed", "unexpected pos")
    )
