#!/bin/bash
# Runs the tests that depend on the kernel under Debian 12's own Linux 6.1, with ordinary KVM.
# QEMU emulates the machine, so the host needs neither root, /dev/fuse nor /dev/kvm.
#
#   tests/nested/run.sh                     the mount, failover and KVM tests
#   tests/nested/run.sh e2e/test_mount ...  these tests, named as ctest names them
#
# Variables named LAYERFS_* reach the tests. LAYERFS_JOBS run at a time. One that takes
# more than LAYERFS_TEST_SECONDS fails, with the stack of every thread.
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/../../scripts/setup.sh"
# shellcheck source=tests/nested/boot.sh
. "$source_dir/tests/nested/boot.sh"

# The longest first, so that no core idles at the end.
default_tests=(failover learning capture_pid prefetch mount memory kvm shim test_run tenants)
export LAYERFS_SOURCE=$source_dir LAYERFS_BUILD=$build_dir
export LAYERFS_JOBS=${LAYERFS_JOBS:-2} LAYERFS_TEST_SECONDS=${LAYERFS_TEST_SECONDS:-900}
export LAYERFS_KILLS=${LAYERFS_KILLS:-1000}
# Emulation is slow: fewer generations, and more time for each step.
export LAYERFS_PATIENCE=${LAYERFS_PATIENCE:-300} LAYERFS_GENERATIONS=${LAYERFS_GENERATIONS:-30}

# The guest's root is these packages and all that they depend on, copied from the host.
root_packages=(bash dash coreutils grep sed findutils diffutils util-linux mount e2fsprogs libc-bin
	binutils python3 openssl zstd fuse3 busybox-static libcmocka0 libcurl4 libjansson4 libxxhash0
	libmount1 libzstd1 libipsec-mb1)

package_files() {
	apt-cache depends --recurse --installed --important "${root_packages[@]}" | grep '^[a-z]' |
		while read -r package; do
			! is_installed "$package" || dpkg-query -L "$package"
		done | grep '^/' | grep -Ev '^/(usr/share/(doc|man|locale|info)|etc|var)/|^/\.$' |
		sed -E 's,^/(bin|sbin|lib|lib64)(/|$),/usr&,'
}

# No package lists these, and without them each start of Python compiles its library anew.
python_caches() {
	find /usr/lib/python3* -name '*.pyc'
}

tree_files() {
	find "$source_dir/tests" "$source_dir/examples" "$build_dir" -name CMakeFiles -prune -o \
		! -name '*.a' ! -name '*.deb' -print
}

make_root() {
	local root=$work/root folder

	mkdir -p "$root"/{dev,etc,proc,run,sys,tmp,var/tmp}
	{ package_files && python_caches && tree_files; } | sort -u |
		tar -c --no-recursion --ignore-failed-read --warning=no-failed-read -T - 2>/dev/null |
		tar -x -C "$root"
	for folder in bin sbin lib lib64; do
		ln -s "usr/$folder" "$root/$folder"
	done
	ln -s /proc/self/mounts "$root/etc/mtab"
	printf '%s\n' root:x:0:0::/tmp:/bin/sh nobody:x:65534:65534::/tmp:/bin/sh >"$root/etc/passwd"
	{
		echo '#!/bin/bash'
		declare -p tests "${!LAYERFS_@}"
		tail -n +2 "$source_dir/tests/nested/guest.sh"
	} >"$root/guest.sh"
	chmod +x "$root/guest.sh"
}

[[ $(uname -m) == x86_64 ]] || die "The nested lane needs an x86-64 host."
install_packages "${build_packages[@]}" "${guest_packages[@]}" "${test_packages[@]}" \
	"${root_packages[@]}"
build_project all

tests=("$@")
if (($# == 0)); then
	for pattern in "${default_tests[@]}"; do
		mapfile -t found < <(list_tests "$build_dir" -R "$pattern")
		((${#found[@]})) || die "No test matches $pattern."
		tests+=("${found[@]}")
	done
fi
mapfile -t tests < <(printf '%s\n' "${tests[@]}" | awk '!seen[$0]++')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
make_root
nested_arguments+=" maxcpus=1" nested_silence_limit=180 # see guest.sh
boot_nested "$work" "$work/root" /guest.sh
