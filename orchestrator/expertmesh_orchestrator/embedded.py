"""A private Ray for one deployment: it contacts nothing, listens on loopback, and leaves nothing behind."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from expertmesh.core.errors import WorkerError, first_line

LONGEST_TEMPORARY_PATH = 20  # Ray's socket paths must fit in 107 bytes
DISCONNECT_SECONDS = 0.5
OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray accepts; no tensor goes through it

# Waits for our line or our death. Most of Ray dies with us, but its agents go on trying to report that for
# a minute, so this ends whatever is still writing to this deployment's logs.
JANITOR = """
trap "" TERM
read -r _
for _ in 1 2 3 4 5; do
  pids=$(find /proc/[0-9]*/fd -lname "$0/session_*/logs/*" -perm -u=w 2>&- | cut -d/ -f3 | grep -vx $PPID)
  [ -n "$pids" ] || break
  kill -KILL $pids 2>&-
  sleep 0.5
done
rm -rf "$0"
"""


@contextmanager
def private_folder() -> Iterator[Path]:
    """A folder that only its owner can enter, and that goes even if this process is killed."""
    parent = os.path.realpath(tempfile.gettempdir())
    folder = tempfile.mkdtemp(prefix="em-", dir=parent if len(parent) <= LONGEST_TEMPORARY_PATH else "/tmp")
    with subprocess.Popen(
        ["sh", "-c", JANITOR, folder], stdin=subprocess.PIPE, start_new_session=True
    ) as janitor:
        try:
            yield Path(folder)
        finally:
            janitor.communicate(b"\n")


@contextmanager
def embedded_ray(folder: Path, actors: int) -> Iterator[None]:
    """Changes this process's directory and HOME for good, so find the user's files first."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its network settings were made")
    # Without this file in HOME, a head node asks the clouds' metadata addresses where it is running.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = folder / ".ray/auth_token"  # Ray would make one itself, and announce it on the terminal
    token.parent.mkdir(0o700)
    token.touch(0o600)
    token.write_text(secrets.token_hex(32))
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(folder),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # read on Linux too: it keeps Ray on loopback
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="disabled",
        RAY_memory_monitor_refresh_ms="0",  # it would kill a worker where we would pre-empt a request
    )
    os.chdir(folder)  # workers import from this directory first, and the user's may hold a checkpoint
    import ray

    # Ray's processes inherit this, so a SIGTERM to the whole group leaves them running while we drain.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    others = set(psutil.Process().children())
    try:
        ray.init(
            address="local",
            num_cpus=actors,  # Ray starts this many processes at once; the core budget is ours to keep
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _temp_dir=str(folder),
        )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        yield
    except ray.exceptions.RayError as error:
        raise WorkerError(f"Ray failed: {first_line(getattr(error, 'cause', None) or error)}") from None
    finally:
        # Ray disconnects, then gives each of its daemons a second to obey the SIGTERM that they block.
        threading.Timer(DISCONNECT_SECONDS, _kill, [set(psutil.Process().children()) - others]).start()
        ray.shutdown()


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
