#!/bin/sh
# Usage: build.sh DIR [small|python|large|disk]
#
# Makes a Linux guest for QEMU: DIR/vmlinuz and DIR/KIND.cpio. The guest warms a heap, prints
# "ready", and then answers each line on its serial port:
#
#   a number    changes a few places in the heap, which the number chooses
#   "sum"       reads the whole heap
#
# An answer is the count of requests so far and a running checksum. DIR/KIND.workload is the same
# program for the host, which therefore tells what a guest must answer.
#
# small has a heap of 8 MiB and fits in 128 MiB. python has Debian's Python and wants 512 MiB.
# large is that with ten times the records, and wants 5 GiB.
# disk is another guest: it mounts the ext4 of its virtio disk at /mnt, runs each line as a shell
# command there, and answers with the output on one line.
# The file cmdline has kernel arguments that spare an emulated guest its calibrations and self-tests.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
dir=${1:?usage: build.sh DIR [small|python|large|disk]}
kind=${2:-small}

add_small() {
	${CC:-cc} -O2 -static -s -o "$root/workload" "$here/workload.c"
}

add_python() {
	install -m 755 "$here/workload.py" "$root/workload"
	library=$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
	{
		echo /usr/bin/python3
		ldd /usr/bin/python3 | grep -o '/[^ ]*'
		find "$library" -maxdepth 1 -name '*.py'
		find "$library/__pycache__" "$library/collections" "$library/encodings" \
			"$library/json" "$library/re" -type f
	} | xargs cp --parents --dereference --preserve=timestamps -t "$root"
}

add_large() {
	add_python
	sed -i -E 's/^(POPULAR_)?RECORDS = .*/& * 10/' "$root/workload"
}

add_disk() {
	modules="virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_mmio
		virtio_blk virtio_balloon virtio_console crc16 crc32c_generic mbcache jbd2 ext4"
	mkdir "$root/modules" "$root/mnt" "$root/proc"
	dpkg-deb --fsys-tarfile "$dir/kernel.deb" |
		tar -x -C "$root/modules" --transform 's,.*/,,' --wildcards '*/virtio*.ko' '*/crc*.ko' \
			'*/mbcache.ko' '*/jbd2.ko' '*/ext4.ko' 2>/dev/null || true # some are built in
	cat >"$root/workload" <<WORKLOAD
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
for module in $(echo "$modules" | xargs); do
	[ ! -e /modules/\$module.ko ] || insmod /modules/\$module.ko
done
mount -t ext4 /dev/vda /mnt && cd /mnt && echo ready || exit
while read -r line; do
	echo \$(eval "\$line" 2>&1 </dev/null)
done
WORKLOAD
	chmod +x "$root/workload"
}

case $kind in
small | python | large | disk) ;;
*)
	echo "build.sh: there is no guest called $kind; choose small, python, large or disk" >&2
	exit 2
	;;
esac

"$here/fetch-kernel.sh" "$dir"
exec 9>"$dir/$kind.lock"
flock 9
if [ -e "$dir/$kind.cpio" ] && [ -z "$(find "$here" -newer "$dir/$kind.cpio")" ]; then
	exit 0
fi

root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
install -D /bin/busybox "$root/bin/busybox"
cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox mount -t devtmpfs dev /dev
/bin/busybox stty -echo -onlcr
exec /workload
INIT
chmod +x "$root/init"
"add_$kind"

install "$root/workload" "$dir/$kind.workload"
(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$dir/$kind.cpio.new"
mv "$dir/$kind.cpio.new" "$dir/$kind.cpio"
