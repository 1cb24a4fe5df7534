# shellcheck shell=bash disable=SC2034 # the variables are for the scripts that source this one
#
# Installs what is missing on Debian, and builds. Source it from bash.
# Set LAYERFS_NO_INSTALL=1 to provide the dependencies yourself.

source_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=${LAYERFS_BUILD:-$source_dir/build}

build_packages=(gcc libc6-dev cmake ninja-build pkgconf libssl-dev libzstd-dev libxxhash-dev
	libmount-dev libfuse3-dev fuse3 libcurl4-openssl-dev libjansson-dev)
guest_packages=(qemu-system-x86 qemu-utils e2fsprogs busybox-static cpio xz-utils socat python3)
test_packages=(libcmocka-dev python3 git openssl zstd zsh mandoc runsc
	docker-registry skopeo nginx apache2-utils curl ca-certificates)
if [[ $(uname -m) == x86_64 ]]; then
	build_packages+=(libipsec-mb-dev)
fi

say() {
	printf '%s\n' "$*" >&2
}

die() {
	say "$*"
	exit 1
}

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		die "This needs root, and sudo is not installed. Run as root: $*"
	fi
}

apt_get() {
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3 "$@" >&2 </dev/null
}

# A source that is down is no reason to stop: if it mattered, the install says so.
refresh_package_lists() {
	[[ ${package_lists_fresh-} ]] || apt_get update || true
	package_lists_fresh=1
}

is_installed() {
	[[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]
}

# Debian starts the servers that it installs, and again at each boot. The tests start their own.
# A policy that the host already has stays in charge.
install_without_services() (
	policy=/usr/sbin/policy-rc.d
	if [[ ! -e $policy ]]; then
		trap 'as_root rm -f "$policy"' EXIT
		trap 'exit 1' HUP INT TERM
		printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" >/dev/null
		as_root chmod 755 "$policy"
	fi
	apt_get install -y --no-install-recommends -o Dpkg::Use-Pty=0 "$@" || exit
	for package; do
		for unit in $(dpkg-query -L "$package" | sed -n 's|.*/systemd/system/\([^/]*\.service\)$|\1|p'); do
			as_root rm -f "/etc/systemd/system/multi-user.target.wants/$unit"
		done
	done
)

# install_packages PACKAGE...
install_packages() {
	local package missing=()

	[[ -z ${LAYERFS_NO_INSTALL-} ]] || return 0
	if ! command -v apt-get >/dev/null; then
		say "There is no apt-get here, so nothing is installed. On Debian this needs: $*"
		return 0
	fi
	for package; do
		if ! is_installed "$package" && [[ " ${missing[*]} " != *" $package "* ]]; then
			missing+=("$package")
		fi
	done
	((${#missing[@]})) || return 0

	say "Installing with apt-get, as root: ${missing[*]}"
	as_root true
	refresh_package_lists
	install_without_services "${missing[@]}" || die "Cannot install: ${missing[*]}"
}

# build_project [TARGET...]
# Configures each time, since a package may have been installed since the last build.
build_project() {
	local generator=(-G Ninja)

	[[ ! -e $build_dir/CMakeCache.txt ]] || generator=()
	say "Building in $build_dir"
	cmake -S "$source_dir" -B "$build_dir" "${generator[@]}" --log-level=WARNING >&2 &&
		cmake --build "$build_dir" --parallel "$(nproc)" --target "${@:-all}" >&2
}

# run_tests BUILD [CTEST-OPTION...]
# Two jobs for each core, since many tests mostly wait. --timeout is for a test that sets none.
# ctest hides the output of a test that passes, and with it the cases that were skipped.
run_tests() {
	local status=0

	ctest --test-dir "$1" --parallel $(($(nproc) * 2)) --timeout 240 --output-on-failure \
		--no-tests=error "${@:2}" || status=$?
	grep -a '^SKIPPED' "$1/Testing/Temporary/LastTest.log" | sort -u || true
	return $status
}

# list_tests BUILD [CTEST-OPTION...]
list_tests() {
	ctest --test-dir "$1" -N "${@:2}" | sed -n 's/^ *Test *#[0-9]*: //p'
}
