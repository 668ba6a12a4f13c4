"""Choosing a backend by argument, environment and file."""

import pytest

import hal

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, install_backend, only_these_backends):
    install_backend("lazy", "support.lazy_backend:LazyBackend")
    (folder := tmp_path / "project" / "inner").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder.parent


def chosen(argument=None):
    with hal.open(argument) as device:
        return device.info.id


def test_each_setting_overrides_those_further_away(project, monkeypatch):
    assert chosen() == "lazy:0"
    (project / "pyproject.toml").write_text('[tool.hal]\nbackend = "shm"')
    assert chosen() == "shm:0"
    (project / "hal.toml").write_text('backend = "lazy:1"')
    assert chosen() == "lazy:1"
    (project / "inner/pyproject.toml").write_text("[tool.other]")
    assert chosen() == "lazy:1"
    (project / "inner/pyproject.toml").write_text('[tool.hal]\nbackend = "shm"')
    assert chosen() == "shm:0"
    monkeypatch.setenv("HAL_BACKEND", "lazy")
    assert chosen() == "lazy:0"
    assert chosen("lazy:1") == "lazy:1"


@pytest.mark.parametrize(
    ("value", "expected"),
    [("SHM", "shm:0"), (" Lazy : 1 ", "lazy:1"), ("", "lazy:0"), (" ", "lazy:0")],
)
def test_the_variable_may_be_typed_loosely(monkeypatch, value, expected):
    monkeypatch.setenv("HAL_BACKEND", value)
    assert chosen() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_be_saved_as_windows_saves_it(project, encoding):
    (project / "hal.toml").write_bytes('# größe\r\nbackend = "SHM"\r\n'.encode(encoding))
    assert chosen() == "shm:0"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("hal.toml", b'backend = "smh"', r"'smh', set by .*hal\.toml.*Did you mean 'shm'"),
        ("hal.toml", b'bakend = "shm"', r"hal\.toml has the unknown key.*Did you mean 'backend'"),
        ("hal.toml", b"backend = shm", r"hal\.toml is not valid TOML"),
        ("hal.toml", b"backend = 3", "name in quotes"),
        ("hal.toml", b'backend = "shm:x"', "does not name a backend"),
        ("hal.toml", b"# gr\xf6\xdfe", "Save it as UTF-8"),
        ("pyproject.toml", b"[tool.hal]\nbackend =", r"pyproject\.toml is not valid TOML"),
        ("pyproject.toml", b"[tool]\nhal = 1", "must be a table"),
    ],
)
def test_a_wrong_setting_is_named_with_its_place(project, file, text, message):
    (project / file).write_bytes(text)
    with pytest.raises(hal.ConfigError, match=message):
        hal.open()
    assert chosen("shm") == "shm:0"


def test_somebody_elses_broken_pyproject_is_passed_over(project):
    (project / "pyproject.toml").write_text("[not toml")
    assert chosen() == "lazy:0"


def test_a_wrong_variable_or_argument_is_named(monkeypatch):
    monkeypatch.setenv("HAL_BACKEND", "lasy")
    with pytest.raises(hal.ConfigError, match=r"HAL_BACKEND.*Did you mean 'lazy'"):
        hal.open()
    with pytest.raises(ValueError, match="argument"):
        hal.open("shm:")
    with pytest.raises(TypeError, match="backend"):
        hal.open(0)
