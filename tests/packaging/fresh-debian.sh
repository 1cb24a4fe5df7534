#!/bin/bash
# Tries the committed tree the way a newcomer gets it, each step in a fresh Debian 12 of its own.
# Needs root and the network, and takes long: it is for releases, not for CI.
#
#   tests/packaging/fresh-debian.sh [STEP...]
#
#   tests      tests/run.sh, in a clone, with nothing done before
#   demo       examples/demo.sh, likewise
#   sudo       examples/demo.sh as an ordinary user who has sudo
#   packages   build the packages, and run lintian
#   installed  those packages alone: import, fstab, run, pkg-config and CMake
#   service    those packages under systemd: start, upgrade and shut down beside a mapper
#   clang      build with clang, and without libipsec-mb
#   arm64      cross-build
#
# $LAYERFS_FRESH_DIR keeps the base system and the packages between runs. $MIRROR picks the archive.
# shellcheck disable=SC2317 # the steps are called by name
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/../../scripts/setup.sh"
# shellcheck source=tests/nested/boot.sh
. "$source_dir/tests/nested/boot.sh"

all_steps=(tests demo sudo packages installed service clang arm64)
here=/src/tests/packaging

# Runs a shell command in $root. Its mounts and processes end with it, in namespaces of its own.
inside() {
	unshare --mount --pid --fork --kill-child "$source_dir/tests/packaging/enter.sh" "$root" "$*"
}

apt_inside() {
	inside "apt-get -qq update && DEBIAN_FRONTEND=noninteractive" \
		"apt-get -qq -y --no-install-recommends $* >/dev/null"
}

fresh_root() {
	if [[ ! -e $work/base ]]; then
		debootstrap --variant=minbase bookworm "$work/base.new" ${MIRROR:+"$MIRROR"} >/dev/null
		mv "$work/base.new" "$work/base"
	fi
	rm -rf --one-file-system "$root"
	cp -a "$work/base" "$root"
	cp /etc/hosts /etc/resolv.conf "$root/etc/"
	git clone -q "file://$source_dir" "$root/src"
}

install_built_packages() {
	cp -r "$work/packages" "$root/packages"
	apt_inside install "/packages/*.deb $*"
}

step_tests() {
	inside tests/run.sh
}

step_demo() {
	inside examples/demo.sh
}

step_sudo() {
	apt_inside install sudo
	inside "useradd -m user && chown -R user /src &&" \
		"echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user &&" \
		"su user -c examples/demo.sh"
}

step_packages() {
	apt_inside build-dep .
	apt_inside install lintian
	inside "dpkg-buildpackage --no-sign && lintian --allow-root --fail-on error,warning ../*.changes"
	rm -rf "$work/packages"
	mkdir "$work/packages"
	cp "$root"/{layerfs,liblayerfs0,liblayerfs-admin0,liblayerfs-dev}_*.deb "$work/packages/"
}

step_installed() {
	install_built_packages
	inside "$here/use-program.sh"
	apt_inside install gcc libc6-dev make cmake pkgconf
	inside "$here/use-library.sh"
}

step_service() {
	install_packages "${guest_packages[@]}" e2fsprogs
	install_built_packages systemd python3-minimal
	cp "$source_dir"/tests/packaging/check.service "$root/etc/systemd/system/"
	boot_nested "$scratch" "$root" /lib/systemd/systemd --unit=check.service --show-status=no
	grep -aq 'mapper: read its last page at shutdown' "$scratch/console"
}

step_clang() {
	apt_inside build-dep .
	apt_inside install clang libipsec-mb-dev- libipsec-mb1-
	inside "CC=clang cmake --preset dev && ninja -C build &&" \
		"build/bin/layerfs --version | grep openssl && ctest --test-dir build -R '^unit/'"
}

step_arm64() {
	inside dpkg --add-architecture arm64
	apt_inside build-dep -a arm64 .
	apt_inside install gcc-aarch64-linux-gnu
	inside "PKG_CONFIG=aarch64-linux-gnu-pkg-config cmake --preset dev -DCMAKE_SYSTEM_NAME=Linux" \
		"-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc &&" \
		"ninja -C build -k 0"
}

steps=("${@:-${all_steps[@]}}")
for step in "${steps[@]}"; do
	[[ " ${all_steps[*]} " == *" $step "* ]] || die "No step '$step'. There are: ${all_steps[*]}"
done
((EUID == 0)) || die "This needs root."
install_packages debootstrap git

scratch=$(mktemp -d -p "${LAYERFS_FRESH_DIR:-/var/tmp}")
trap 'rm -rf --one-file-system "$scratch"' EXIT
work=${LAYERFS_FRESH_DIR:-$scratch}
root=$scratch/root

for step in "${steps[@]}"; do
	echo "=== $step"
	fresh_root
	"step_$step"
	echo "=== $step passed"
done
