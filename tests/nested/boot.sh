# shellcheck shell=bash disable=SC2154 # scripts/setup.sh comes first
# Boots a folder as the root of a machine that runs Debian 12's cloud kernel, with FUSE and KVM.

PATH=$PATH:/usr/sbin:/sbin
nested_time_limit=7200
nested_silence_limit=$nested_time_limit
# With "fast strings" the guest copies a byte at a time, which is slow to emulate.
nested_cpu=max,erms=off,fsrm=off,la57=off
# Without tsc=reliable it tells the time by an emulated device, under a lock that all CPUs share.
nested_arguments='console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 tsc=reliable'
# On a busy host, the timer misses the deadline of a check that ends in a panic.
nested_arguments+=' no_timer_check'
# In the order of loading.
nested_modules=(virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci virtio_blk
	loop fuse irqbypass kvm kvm-amd)

# make_initramfs WORK KERNEL-PACKAGE
make_initramfs() {
	local root=$1/initramfs i

	mkdir -p "$root"/{bin,dev,modules,root}
	dpkg-deb -x "$2" "$1/kernel"
	for i in "${!nested_modules[@]}"; do
		cp "$(find "$1/kernel" -name "${nested_modules[i]}.ko")" "$root/modules/$((10 + i)).ko"
	done
	cp /bin/busybox "$root/bin/"
	cp "$source_dir/tests/nested/init.sh" "$root/init"
	(cd "$root" && find . | cpio --quiet -o -H newc -R 0:0) >"$1/initramfs.cpio"
}

# watch_console PID-FILE: passes the console on, and ends a machine that has fallen silent.
watch_console() {
	local line status=0

	while ((status == 0)); do
		IFS= read -r -t "$nested_silence_limit" line || status=$?
		printf '%s\n' "$line"
	done
	((status > 128)) || return 0
	say "The machine has printed nothing for $nested_silence_limit s. Its kernel hangs, or QEMU."
	kill "$(<"$1")"
}

# boot_nested WORK ROOT INIT [ARGUMENT...]
# Leaves the guest's output in WORK/console. Succeeds if that has "nested: N passed, 0 failed".
boot_nested() {
	local work=$1 root=$2 kernel=$build_dir/guest

	"$source_dir/examples/guest/fetch-kernel.sh" "$kernel"
	make_initramfs "$work" "$kernel/kernel.deb"
	mke2fs -q -F -t ext4 -d "$root" "$work/root.img" 16G >/dev/null
	timeout --foreground $nested_time_limit qemu-system-x86_64 -accel tcg -cpu $nested_cpu \
		-smp 2 -m 4G -nodefaults -display none -no-reboot -serial stdio -pidfile "$work/pid" \
		-kernel "$kernel/vmlinuz" -initrd "$work/initramfs.cpio" \
		-append "$nested_arguments -- ${*:3}" \
		-drive "file=$work/root.img,format=raw,if=virtio,cache=unsafe" </dev/null |
		watch_console "$work/pid" | tee "$work/console"
	grep -aq 'nested: [1-9][0-9]* passed, 0 failed' "$work/console"
}
