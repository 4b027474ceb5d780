# Sourced by the other scripts: `environment FOLDER EXTRAS` makes a virtual environment and puts it first on PATH.

find_python() {
  for candidate in "${PYTHON:-}" python3 python3.14 python3.13 python3.12 python3.11 python; do
    if [ -n "$candidate" ] && "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "haloconv needs Python 3.11 or later. Install it, or set PYTHON to its path." >&2
  return 1
}

# cuda12 or cuda13 by the driver's version, or nothing without a GPU.
cuda_extra() {
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1 | cut -d. -f1) || true
  case $driver in
    '' | *[!0-9]*) ;;
    *) if [ "$driver" -ge 580 ]; then echo cuda13; else echo cuda12; fi ;;
  esac
}

environment() {
  wanted="$2 $(cksum <pyproject.toml) $PWD"
  if [ "$(cat "$1/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing haloconv[$2] into $1" >&2
    if [ ! -x "$1/bin/pip" ]; then
      python=$(find_python)
      "$python" -m venv "$1"
    fi
    "$1/bin/pip" install --quiet uv
    # uv is several times faster, but only pip reads a site's pip.conf.
    UV_SYSTEM_CERTS=1 "$1/bin/uv" pip install --quiet --python "$1/bin/python" --editable ".[$2]" ||
      "$1/bin/pip" install --quiet --editable ".[$2]"
    echo "$wanted" >"$1/installed"
  fi
  # Without cached bytecode, every process would compile Dask and NumPy again.
  unset PYTHONDONTWRITEBYTECODE
  PATH="$PWD/$1/bin:$PATH"
}
