# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what a build needs, and builds. It downloads only what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${HEDDLE_BUILD_DIR:-$root/build}
torch_pin=torch==2.11.0

say() { echo "heddle: $*" >&2; }
fail() { say "$*"; exit 1; }

command -v python3 >/dev/null || fail "python3 is needed, to fetch and tokenize"
command -v "${CXX:-c++}" >/dev/null || fail "a C++20 compiler is needed, such as g++ 12 or later"
if [ -x "$root/.venv/bin/python3" ]; then PATH=$root/.venv/bin:$PATH; fi

# nproc obeys OMP_NUM_THREADS, which training jobs often set to 1.
cores() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }

has_modules() { python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@"; }

# Installs into .venv/, which also sees what python3 already has.
pip_install() {
  if [ ! -x "$root/.venv/bin/pip" ]; then
    local outer
    outer=$(python3 -c 'import site; print("\n".join([*site.getsitepackages(), site.getusersitepackages()]))')
    python3 -m venv "$root/.venv" || { rm -rf "$root/.venv"; fail "cannot make .venv/; on Debian and Ubuntu, install python3-venv"; }
    PATH=$root/.venv/bin:$PATH
    echo "$outer" >"$(python3 -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
  fi
  say "installing $* in .venv/"
  python3 -m pip install --quiet --disable-pip-version-check "$@" >&2
}

has_python_torch() {
  python3 -c 'import importlib.metadata as m, sys; sys.exit([*map(int, m.version("torch").split(".")[:2])] < [2, 11])' 2>/dev/null
}

has_libtorch_in_prefix() {
  local prefix
  while read -r -d : prefix; do
    [ -f "$prefix/share/cmake/Torch/TorchConfig.cmake" ] || [ -f "$prefix/Torch/TorchConfig.cmake" ] && return 0
  done <<<"${CMAKE_PREFIX_PATH:-}:"
  return 1
}

has_header() { "${CXX:-c++}" -std=c++20 -E -x c++ -include "$1" /dev/null >/dev/null 2>&1; }

# Root on Debian or Ubuntu gets the system's packages. For everyone else CMake fetches pinned releases.
install_libraries() {
  local missing=()
  has_header yaml-cpp/parser.h || missing+=(libyaml-cpp-dev)
  has_header nlohmann/json_fwd.hpp || missing+=(nlohmann-json3-dev)
  has_header png.h || missing+=(libpng-dev)
  has_header CLI/Version.hpp || missing+=(libcli11-dev)
  has_header gtest/gtest_prod.h || missing+=(libgtest-dev)
  if [ ${#missing[@]} -eq 0 ] || [ "$(id -u)" -ne 0 ] || ! command -v apt-get >/dev/null; then return; fi
  say "installing ${missing[*]}"
  (apt-get update -qq && apt-get install -y -qq "${missing[@]}") >/dev/null || say "that failed, so CMake will fetch them"
}

configure() {
  has_libtorch_in_prefix || has_python_torch || pip_install "$torch_pin" numpy
  printf '%s\n' 3.25 "$(cmake --version 2>/dev/null | awk 'NR == 1 {print $3}')" | sort -CV || pip_install 'cmake>=3.25'
  command -v ninja >/dev/null || pip_install ninja
  install_libraries
  cmake -S "$root" -B "$build" -G Ninja --log-level=NOTICE "-DHEDDLE_CUDA_ARCHS=${HEDDLE_CUDA_ARCHS:-}" >&2
}

# Builds the named targets. Its output goes to stderr.
build() {
  if [ ! -f "$build/build.ninja" ]; then
    configure
  elif [ -n "${HEDDLE_CUDA_ARCHS:-}" ] && ! grep -qx "HEDDLE_CUDA_ARCHS:STRING=$HEDDLE_CUDA_ARCHS" "$build/CMakeCache.txt"; then
    configure
  fi
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}" --target "$@" >&2
}
