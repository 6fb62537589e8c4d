"""Replace a file in one step, so that a reader finds the old one or the new one, whole."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

# How a file system says that it does not offer a flush, as opposed to a flush that failed.
_NOT_OFFERED = {
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.EACCES, errno.EPERM, errno.EBADF),
}


def check_regular(path: Path) -> None:
    """Refuse a path that is a folder, a pipe or a device."""
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        code = errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL
        raise OSError(code, "Not a regular file", str(path))


@contextlib.contextmanager
def replacing(path: Path, sync: bool) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces `path`.

    With `sync`, the data reaches the disk before the rename, and the rename before this returns.
    """
    target = Path(os.path.realpath(path))  # write through a symbolic link
    exists = target.exists()
    if exists:
        check_regular(path)
        path.open("rb+").close()  # fail on a read-only file, which a rename would replace
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    with tempfile.TemporaryDirectory(prefix=".treetensor-", dir=target.parent) as folder:
        draft, fresh = Path(folder, "draft"), Path(folder, "fresh")
        yield draft
        fresh.touch()  # a new file gets the umask's mode; safetensors writes owner-only files
        with contextlib.suppress(OSError):  # some mounts, such as FAT and SMB, refuse chmod
            shutil.copymode(target if exists else fresh, draft)
        if sync:
            _flush(draft, os.O_RDWR)  # Windows flushes only a file that is open for writing
        draft.replace(target)
    if sync:
        _flush(target.parent, os.O_RDONLY)


def _flush(path: Path, flags: int) -> None:
    """Wait until a file or a folder is on the disk, if its file system offers that."""
    try:
        descriptor = os.open(path, flags)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
