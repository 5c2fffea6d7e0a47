import os

import pytest

from conformal_torch.core.atomic import replacing


def write(path, text):
    with replacing(path) as temporary:
        temporary.write_text(text)


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    write(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and permissions")
def test_links_and_permissions_survive(tmp_path):
    path, link = tmp_path / ("x" * 255), tmp_path / "link"
    write(path, "old")
    path.chmod(0o600)
    link.symlink_to(path)
    write(link, "new")
    assert link.is_symlink() and path.read_text() == "new" and path.stat().st_mode & 0o777 == 0o600


def test_an_impossible_destination_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        write(tmp_path / "missing" / "file", "")
    with pytest.raises(OSError, match="not an ordinary file"):
        write(tmp_path, "")
