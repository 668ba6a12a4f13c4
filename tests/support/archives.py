"""Zip files, true or false."""

import io
import warnings
import zipfile


def zipped(*members, method=zipfile.ZIP_STORED, **claims):
    """`claims` are what the directory says of the last member."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w", method) as archive:
        for name, data in members:
            archive.writestr(zipfile.ZipInfo(name), data, method)
        for field, value in claims.items():
            setattr(archive.filelist[-1], field, value)
    return file.getvalue()
