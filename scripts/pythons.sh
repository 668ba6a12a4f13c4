# Sourced by scripts/test, which sets $tools. A version is spelled 3.14, or 3.14t if it is free-threaded.

# Prints the path of a Python of that version that works: a pyenv shim may exist and not work.
find_python() {
    local candidate
    for candidate in "python$1" "$tools/python$1/bin/python" "$tools/uv$1"/*/bin/python \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/"python$1"; do
        "$candidate" -c '
import os, sys
is_right = "%d.%d%s" % (*sys.version_info[:2], sys.abiflags) == sys.argv[1]
print(os.path.realpath(sys.executable)) if is_right else sys.exit(1)' "$1" 2>/dev/null && return
    done
    return 1
}

install_python() {
    echo "Installing Python $1 under .tox/" >&2
    if command -v micromamba >/dev/null; then
        local packages=("python=${1%t}")
        [[ $1 != *t ]] || packages+=(python-freethreading)
        micromamba create -q -y -p "$tools/python$1" -c conda-forge "${packages[@]}" >&2
    else
        "$tools/tox/bin/python" -m pip install -q uv >&2 &&
            "$tools/tox/bin/uv" python install --no-bin --install-dir "$tools/uv$1" "$1" >&2
    fi
}

# Puts that Python, and nothing else of its installation, where tox will find it.
provide_python() {
    local python
    python=$(find_python "$1" || { install_python "$1" && find_python "$1"; }) || return
    mkdir -p "$tools/bin" && ln -sf "$python" "$tools/bin/python$1"
    [[ :$PATH: == *:$tools/bin:* ]] || PATH=$tools/bin:$PATH
}

# The environments that name no version run on tox's own Python. Their libraries all have wheels for 3.11.
provide_tox() {
    "$tools/tox/bin/python" -c 'import tox' 2>/dev/null && return
    local python
    python=$(find_python 3.11 || find_python 3.12 || find_python 3.13 || find_python 3.14) || {
        echo "No Python was found. Install Python 3.11 or later." >&2
        exit 1
    }
    "$python" -m venv --clear "$tools/tox" || {
        echo "Python's venv module is needed. On Debian or Ubuntu: apt install python3-venv" >&2
        exit 1
    }
    "$tools/tox/bin/python" -m pip install -q 'tox>=4.30,<5'
}
