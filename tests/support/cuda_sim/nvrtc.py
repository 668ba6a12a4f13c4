# ruff: noqa: N802  (the names are CuPy's)
"""The real NVRTC, but that each cubin ends with its source, for the host to compile too."""

import json

from hal.plugin import Source

_INCLUDE = "--include-path="
_MARK = b"\0the simulator's source:"


class Nvrtc:
    def __init__(self):
        from cupy.cuda import nvrtc

        self._real, self._programs = nvrtc, {}

    def __getattr__(self, name):
        return getattr(self._real, name)

    def getVersion(self):
        """The version is in the key of the plugin's cache, so a GPU never gets these cubins."""
        return *self._real.getVersion(), "simulated"

    def createProgram(self, src, name, headers, include_names):
        program = self._real.createProgram(src, name, headers, include_names)
        self._programs[program] = {"text": src, "expressions": []}
        return program

    def addNameExpression(self, prog, name):
        self._real.addNameExpression(prog, name)
        self._programs[prog]["expressions"].append(name)

    def compileProgram(self, prog, options):
        from plughal_cuda.compiler import header_folders

        folders = [each.removeprefix(_INCLUDE) for each in options if each.startswith(_INCLUDE)]
        self._programs[prog]["include"] = [each for each in folders if each not in header_folders()]
        self._real.compileProgram(prog, options)

    def getCUBIN(self, prog):
        found = self._programs[prog]
        symbols = {self.getLoweredName(prog, each): each for each in found["expressions"]}
        trailer = json.dumps([found["text"], found["include"], symbols])
        # CuPy strips the last byte, and counts on a NUL after it.
        return self._real.getCUBIN(prog) + _MARK + trailer.encode()

    def destroyProgram(self, prog):
        del self._programs[prog]
        self._real.destroyProgram(prog)


def source_in(image):
    """Return the source, and the expression for each mangled name."""
    text, include, symbols = json.loads(image.rpartition(_MARK)[2])
    return Source(text=text, name="kernel.cu", include=tuple(include)), symbols
