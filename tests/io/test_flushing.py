"""What `save` asks of the file system, and what it does if that refuses."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import treetensor as tt
from tests.io.support import assert_same

NEW = {"w": torch.arange(3000.0)}


@pytest.fixture
def path(tmp_path):
    tt.save("old", tmp_path / "tree")
    return tmp_path / "tree"


@pytest.mark.parametrize("through_link", [False, True])
def test_the_whole_file_is_flushed_before_the_rename_and_its_folder_after(
    path, monkeypatch, through_link
):
    link = path.parent / "links" / "latest"
    link.parent.mkdir()
    link.symlink_to(path)
    flushed = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        content = os.pread(descriptor, 10**6, 0) if stat.S_ISREG(status.st_mode) else None
        flushed.append((status.st_ino, content, path.read_bytes()))

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fsync)
    tt.save(NEW, link if through_link else path)
    new = path.read_bytes()
    assert flushed == [(path.stat().st_ino, new, old), (path.parent.stat().st_ino, None, new)]
    assert_same(tt.load(path), NEW)


@pytest.mark.parametrize(("options", "count"), [({}, 2), ({"sync": False}, 0)])
def test_sync_decides_whether_anything_is_flushed(tmp_path, monkeypatch, options, count):
    flushed = []
    monkeypatch.setattr(os, "fsync", flushed.append)
    tt.save(NEW, tmp_path / "new", **options)
    assert len(flushed) == count
    assert_same(tt.load(tmp_path / "new"), NEW)


def failing(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("call", ["chmod", "fsync"])
@pytest.mark.parametrize("code", [errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_that_refuses_a_call(path, monkeypatch, call, code):
    monkeypatch.setattr(os, call, failing(code))
    for target in (path, path.with_name("new")):
        tt.save(NEW, target)
        assert_same(tt.load(target), NEW)
    assert sorted(os.listdir(path.parent)) == ["new", "tree"]


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_flush_that_fails_leaves_only_the_old_file(path, monkeypatch, code):
    monkeypatch.setattr(os, "fsync", failing(code))
    with pytest.raises(OSError, match=os.strerror(code)):
        tt.save(NEW, path)
    assert tt.load(path) == "old" and os.listdir(path.parent) == ["tree"]


def test_files_need_no_thread_as_in_an_atexit_handler(path, monkeypatch):
    def submit(*args):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit)
    tt.save(NEW, path)
    assert_same(tt.load(path), NEW)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(tt.FormatError, match="checksum"):
        tt.load(path)
