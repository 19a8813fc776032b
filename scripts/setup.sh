# shellcheck shell=bash
# Sourced by the other scripts: finds or installs what a build needs, and builds. It downloads only what is missing.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build=${HEDDLE_BUILD_DIR:-$root/build}
torch_pin=torch==2.11.0

say() { echo "heddle: $*" >&2; }
fail() { say "$*"; exit 1; }

command -v python3 >/dev/null || fail "python3 is needed, to fetch and tokenize"
command -v "${CXX:-c++}" >/dev/null || fail "a C++20 compiler is needed, such as g++ 12 or later"
PATH=$root/.venv/bin:$PATH # .venv/ may be made later, even by a program that has been started.

# nproc obeys OMP_NUM_THREADS, which training jobs often set to 1.
cores() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }

has_modules() { python3 -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "$@"; }

site_packages() { python3 -c 'import site; print(site.getsitepackages()[0])'; }

is_at_least() { printf '%s\n' "$2" "$1" | sort -CV; }

# Prints the first group of a pattern in what a command prints, or nothing.
read_output() {
  local pattern=$1
  shift
  if [[ $("$@" 2>/dev/null || true) =~ $pattern ]]; then echo "${BASH_REMATCH[1]}"; fi
}

# Makes .venv/, which also sees what python3 already has.
make_venv() {
  if [ -x "$root/.venv/bin/pip" ]; then return; fi
  local outer
  outer=$(python3 -c 'import site; print("\n".join([*site.getsitepackages(), site.getusersitepackages()]))')
  python3 -m venv "$root/.venv" || { rm -rf "$root/.venv"; fail "cannot make .venv/; on Debian and Ubuntu, install python3-venv"; }
  PATH=$root/.venv/bin:$PATH
  echo "$outer" >"$(site_packages)/outer.pth"
}

pip_install() {
  make_venv
  say "installing $* in .venv/"
  python3 -m pip install --quiet --disable-pip-version-check "$@" >&2
}

# usage: torch_variant DRIVER_CUDA TOOLKIT CAPABILITY, each a version such as 12.8, or empty where the machine has none
#
# Prints the build of torch that suits the machine. It prints nothing for the default one, which is for CUDA 13.
torch_variant() {
  local driver=$1 toolkit=$2 capability=${3:-9.0}
  if ! is_at_least "$capability" 7.5; then
    echo cu126 # The later builds have dropped these GPUs.
  elif [[ $driver == 12.* ]] || { [[ $toolkit == 12.* ]] && is_at_least "$toolkit" 12.6; }; then
    if is_at_least "$capability" 10.0 || is_at_least "$toolkit" 12.8; then echo cu128; else echo cu126; fi
  fi
}

install_torch() {
  local nvcc driver toolkit capability variant
  # The order is that of cmake/Toolkit.cmake.
  nvcc=${CUDACXX:-$(PATH=${CUDA_HOME:+$CUDA_HOME/bin:}${CUDA_PATH:+$CUDA_PATH/bin:}$PATH:/usr/local/cuda/bin command -v nvcc || true)}
  toolkit=$(read_output 'release ([0-9.]+)' "$nvcc" --version)
  driver=$(read_output 'CUDA[A-Z ]* Version *: *([0-9.]+)' nvidia-smi)
  capability=$(read_output '^([0-9]+\.[0-9])' nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
  variant=$(torch_variant "$driver" "$toolkit" "$capability")
  if [ -n "$variant" ]; then
    if pip_install "$torch_pin" --index-url "https://download.pytorch.org/whl/$variant"; then return; fi
    say "torch's $variant build suits this machine, but cannot be downloaded, so the one for CUDA 13 takes its place"
  fi
  pip_install "$torch_pin"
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

# Configures the build, and passes its arguments to CMake.
# shellcheck disable=SC2120
configure() {
  has_libtorch_in_prefix || has_python_torch || { install_torch; pip_install numpy; }
  is_at_least "$(read_output 'version ([0-9.]+)' cmake --version)" 3.25 || pip_install 'cmake>=3.25'
  command -v ninja >/dev/null || pip_install ninja
  install_libraries
  cmake -S "$root" -B "$build" -G Ninja --log-level=NOTICE "-DHEDDLE_CUDA_ARCHS=${HEDDLE_CUDA_ARCHS:-}" "$@" >&2
}

# Builds the named targets. Its output goes to stderr.
build() {
  if [ ! -f "$build/build.ninja" ]; then
    configure
  elif [ -n "${HEDDLE_CUDA_ARCHS:-}" ] && ! grep -qx "HEDDLE_CUDA_ARCHS:STRING=$HEDDLE_CUDA_ARCHS" "$build/CMakeCache.txt"; then
    configure
  fi
  # Runs that start together take turns here.
  flock "$build" cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}" --target "$@" >&2
}

# Hands over to a built program. Which Python packages it needs depends on its data, so it may install those itself.
start() { HEDDLE_INSTALLER=$root/scripts/install-package exec "$build/$1" "${@:2}"; }
