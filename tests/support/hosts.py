"""The host backends that the tests of channels and the store run on."""

import pytest

from support.processes import TESTS

#: By name, the classes of `file_host`.
FILE_HOSTS = {"files": "FileHost", "onlychannels": "Channels", "onlystore": "Store"}


def install_file_hosts(request):
    """Install the second host backend and its two halves, and return the folder of their files."""
    install, monkeypatch = map(request.getfixturevalue, ("install_backend", "monkeypatch"))
    for name, attribute in FILE_HOSTS.items():
        install(name, f"support.file_host:{attribute}")
    (folder := request.getfixturevalue("tmp_path") / "file-host").mkdir()
    monkeypatch.setenv("FILE_HOST_DIR", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=":")
    return folder


@pytest.fixture(params=["shm", "files"])
def host_backend(request):
    if request.param in FILE_HOSTS:
        install_file_hosts(request)
    return request.param
