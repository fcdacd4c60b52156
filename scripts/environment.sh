# Sourced by `run` and `test`. It makes a virtual environment on first use, from a Python that is installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.13 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "tpu-spec needs Python 3.11 or newer. Install it, or set PYTHON to its path." >&2
  return 1
}

# torch_xla and torchax need an older torch than the other environments have, and no libtpu beside it on a CPU.
install_torch_xla() {
  local folder=$1 python
  rm -rf "$folder"
  if command -v micromamba >/dev/null; then
    # PyPI's torch 2.9 is a CUDA build, which does not import without gigabytes of NVIDIA libraries.
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge \
      python=3.11 pip 'pytorch=2.9.*=cpu_generic*'
  else
    python=$(find_python)
    "$python" -m venv "$folder"
  fi
  grep -v '^torch==' "$root/constraints.txt" >"$folder/constraints.txt"
  "$folder/bin/python" -m pip install --quiet --no-compile --constraint "$folder/constraints.txt" \
    --editable "$root" torch_xla torchax flax transformers pytest pytest-xdist
}

# ensure_environment FOLDER EXTRAS installs the project there, again whenever its requirements change.
ensure_environment() {
  local folder=$1 extras=$2 python stamp
  stamp="$root $extras $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  if [ "$(cat "$folder/installed" 2>/dev/null)" != "$stamp" ]; then
    echo "Setting up $folder. This happens once." >&2
    if [ "$extras" = xla ]; then
      install_torch_xla "$folder" >&2
    else
      python=$(find_python)
      "$python" -m venv --clear "$folder"
      "$folder/bin/python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt" \
        --editable "$root${extras:+[$extras]}" >&2
    fi
    if [[ ,$extras, =~ ,(dev|tunix), ]]; then  # the extra has the few of its requirements that are used
      "$folder/bin/python" -m pip install --quiet --no-compile --constraint "$root/constraints.txt" \
        --no-deps google-tunix >&2
    fi
    echo "$stamp" >"$folder/installed"
  fi
}
