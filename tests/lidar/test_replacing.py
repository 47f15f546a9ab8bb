import stat

import pytest

from gmm_nig.support.files import replacing


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "head.pt").write_text("old")
    return path


def test_an_interrupted_write_keeps_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_is_kept_even_while_writing(path, mode):
    path.chmod(mode)
    with replacing(path) as file:
        assert {stat.S_IMODE(each.stat().st_mode) for each in path.parent.iterdir()} == {mode}
        file.write(b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


def test_a_link_is_written_through(path):
    (link := path.with_name("latest.pt")).symlink_to(path.name)
    with replacing(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.read_text() == "new"


def test_a_folder_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="received the folder"), replacing(tmp_path):
        pass
