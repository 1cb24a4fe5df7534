#!/bin/sh
# Usage: fetch-kernel.sh DIR
#
# Downloads Debian's cloud kernel, once, as DIR/kernel.deb and unpacks DIR/vmlinuz from it.
# Nothing is installed. KERNEL=linux-image-amd64 takes the generic one, which has VMGenID.
set -eu

dir=${1:?usage: fetch-kernel.sh DIR}
kernel=${KERNEL:-linux-image-cloud-amd64}
mkdir -p "$dir"
cd "$dir"
exec 9>kernel.lock
flock 9
[ ! -e vmlinuz ] || exit 0

package=$(LC_ALL=C apt-cache depends "$kernel" 2>/dev/null |
	awk '$1 == "Depends:" { print $2; exit }')
if [ -z "$package" ]; then
	echo "fetch-kernel.sh: apt does not know $kernel; run apt-get update" >&2
	exit 1
fi

echo "Downloading $package (it is not installed)" >&2
apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$package" >&2
mv "$package"_*.deb kernel.deb
dpkg-deb --fsys-tarfile kernel.deb | tar -xO --wildcards './boot/vmlinuz-*' >vmlinuz.new
mv vmlinuz.new vmlinuz
