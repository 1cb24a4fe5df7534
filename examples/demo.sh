#!/bin/bash
# Boots a small Linux guest under QEMU, snapshots it, resumes clones from a layerfs mount, and
# forks a guest with a disk.
#
# On Debian it first installs what is missing and builds. With LAYERFS=PROGRAM it does neither.
# QEMU emulates, so it needs no /dev/kvm. All but the build folder is removed at the end.
set -euo pipefail

# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/../scripts/setup.sh"

guest_dir=$build_dir/guest
ram_mib=128
patience=300
# By guest: its process, its serial line and monitor in both directions, and all it was asked.
declare -A pid to_serial from_serial to_monitor from_monitor requests

heading() {
	printf '\n== %s\n' "$*"
}

# Prints a layerfs command and runs it.
show() {
	echo "\$ layerfs $*"
	"$LAYERFS" "$@"
}

build_guests() {
	"$source_dir/examples/guest/build.sh" "$guest_dir" small &&
		"$source_dir/examples/guest/build.sh" "$guest_dir" disk
}

prepare() {
	if [[ -z ${LAYERFS-} ]]; then
		install_packages "${build_packages[@]}" "${guest_packages[@]}"
		build_project layerfs_program
		LAYERFS=$build_dir/bin/layerfs
	fi
	LAYERFS=$(realpath "$(command -v "$LAYERFS")")
	[[ -r /dev/fuse && -w /dev/fuse ]] ||
		die "The demo needs /dev/fuse. In a container, add: --device /dev/fuse --cap-add SYS_ADMIN"
	if ! build_guests; then
		say "Trying again with fresh package lists"
		refresh_package_lists
		build_guests
	fi
	guest_dir=$(realpath "$guest_dir")
}

clean_up() {
	stop_guests
	if mountpoint -q mnt; then
		"$LAYERFS" umount mnt || fusermount3 -u -z mnt
	fi
	cd /
	rm -rf --one-file-system "$scratch"
}

# qmp GUEST COMMAND [ARGUMENTS]: prints the reply.
qmp() {
	local reply

	echo "{\"execute\": \"$2\"${3:+, \"arguments\": $3}}" >&"${to_monitor[$1]}"
	while read -r -t "$patience" -u "${from_monitor[$1]}" reply; do
		case $reply in
		'{"return"'*) echo "$reply" && return ;;
		'{"error"'*) die "QEMU refused $2: $reply" ;;
		esac
	done
	die "QEMU did not answer $2"
}

# start GUEST KIND COMMAND...
# The guest's output is read through descriptors that see an end of file if QEMU dies.
start() {
	local name=$1 kind=$2

	mkfifo "$name".{serial,monitor}.{in,out}
	"${@:3}" -nodefaults -no-user-config -no-reboot -display none -accel tcg -m "$ram_mib" \
		-kernel "$guest_dir/vmlinuz" -initrd "$guest_dir/$kind.cpio" \
		-append "$(<"$source_dir/examples/guest/cmdline")" \
		-serial "pipe:$name.serial" -qmp "pipe:$name.monitor" \
		-qmp "unix:$name.qmp,server=on,wait=off" \
		8>"$name.serial.out" 9>"$name.monitor.out" &
	pid[$name]=$!
	exec {serial}<"$name.serial.out" {monitor}<"$name.monitor.out"
	from_serial[$name]=$serial from_monitor[$name]=$monitor
	exec {serial}<>"$name.serial.in" {monitor}<>"$name.monitor.in"
	to_serial[$name]=$serial to_monitor[$name]=$monitor
	qmp "$name" qmp_capabilities >/dev/null
}

# on_ram_file MEMORY-OPTIONS COMMAND...: how any VMM can use the mount, with no help from layerfs.
on_ram_file() {
	exec "${@:2}" -machine microvm,memory-backend=ram,suppress-vmdesc=on \
		-global migration.send-configuration=off \
		-object "memory-backend-file,id=ram,size=${ram_mib}M,$1"
}

# boot GUEST KIND COMMAND...
boot() {
	local line

	start "$@"
	until [[ ${line-} == *ready* ]]; do
		read -r -t "$patience" -u "${from_serial[$1]}" line || die "The guest did not boot"
	done
}

# resume GUEST TAG [WRAPPER...]
resume() {
	start "$1" small on_ram_file "mem-path=mnt/tags/$2/memory,share=off" "${@:3}" \
		qemu-system-x86_64 -incoming "exec:cat mnt/tags/$2/state"
	requests[$1]=${requests[$2]}
	await_running "$1"
}

await_running() {
	local status

	until [[ ${status-} == *'"running": true'* ]]; do
		status=$(qmp "$1" query-status)
	done
}

stop_guests() {
	local name

	for name in "${!pid[@]}"; do
		kill -KILL "${pid[$name]}" || true
		wait "${pid[$name]}" || true
		rm -f "$name".*
	done 2>/dev/null
	pid=()
}

# ask GUEST REQUEST: has the guest change its heap and sum all of it, and checks the sum.
ask() {
	local answer expected request

	for request in "$2" sum; do
		requests[$1]+=$request$'\n'
		echo "$request" >&"${to_serial[$1]}"
		read -r -t "$patience" -u "${from_serial[$1]}" answer || die "$1 did not answer"
	done
	expected=$(printf %s "${requests[$1]}" | "$guest_dir/small.workload" | tail -n 1)
	[[ $answer == "$expected" ]] || die "$1 answered '$answer', but the host expects '$expected'"
	printf '%-12s answer %2s: checksum %s, as the host computes it\n' "$1" "${answer% *}" "${answer#* }"
}

capture() {
	show capture --qmp "$1.qmp" "$2"
	requests[$2]=${requests[$1]}
}

# What the running guests' RAM costs the host: each alone (RSS), and all together (PSS).
report_ram() {
	local name first

	for name in "${!pid[@]}"; do
		first=$(qmp "$name" human-monitor-command '{"command-line": "gpa2hva 0"}' |
			sed 's/.* is 0x\([0-9a-f]*\).*/\1/')
		awk -v first="x$first" -v last="x$(printf %x $((0x$first + (ram_mib << 20))))" \
			'/^[0-9a-f]+-/ { inside = "x" $1 >= first && "x" $1 < last } inside' \
			"/proc/${pid[$name]}/smaps"
	done | awk -v what="$1" '$1 == "Rss:" { rss += $2 } $1 == "Pss:" { pss += $2 } END {
		printf "%s: they use %.0f MiB of RAM, which costs the host %.0f MiB\n",
			what, rss / 1024, pss / 1024 }'
}

make_base() {
	heading "Boot a Linux guest, which warms a heap and answers with running checksums"
	boot template small on_ram_file mem-path=ram,share=on qemu-system-x86_64
	ask template 1

	heading "Snapshot it, import the snapshot, and mount the store"
	qmp template stop >/dev/null
	qmp template xen-save-devices-state '{"filename": "state", "live": false}' >/dev/null
	stop_guests
	show import ram base --add state=state
	requests[base]=${requests[template]}
	mkdir mnt
	show mount mnt
}

run_clones() {
	heading "Resume four clones from mnt/tags/base/memory"
	for n in 1 2 3 4; do
		resume "clone-$n" base
	done
	for n in 1 2 3 4; do
		ask "clone-$n" "$n"
	done
	report_ram "Four clones of one snapshot"

	heading "Capture each clone while it runs"
	for n in 1 2 3 4; do
		capture "clone-$n" "sibling-$n"
	done
	stop_guests
}

# run_siblings DESCRIPTION [WRAPPER...]
run_siblings() {
	heading "Resume those four siblings $1"
	for n in 1 2 3 4; do
		resume "guest-$n" "sibling-$n" "${@:2}"
	done
	for n in 1 2 3 4; do
		ask "guest-$n" 7
	done
	report_ram "Four siblings $1"
	stop_guests
}

run_generations() {
	local parent=sibling-1

	heading "Restore, run and capture, three times over"
	for n in 1 2 3; do
		resume "guest-$n" "$parent" "$LAYERFS" run --
		ask "guest-$n" "$n"
		parent=generation-$n
		capture "guest-$n" "$parent"
		stop_guests
	done
	resume guest "$parent"
	ask guest 4
	stop_guests
	show ls
}

flip_byte() {
	local byte

	byte=$(od -An -tu1 -j "$2" -N1 "$1")
	chmod u+w "$1"
	printf %b "\\$(printf %03o $((byte ^ 255)))" | dd of="$1" bs=1 seek="$2" conv=notrunc status=none
}

refuse_damage() {
	local layer status=0

	heading "Flip one byte in the store"
	layer=store/layers/$(basename "$(readlink mnt/tags/base/LAYERS/memory/0000)")
	show umount mnt
	flip_byte "$layer" $(($(stat -c %s "$layer") / 2))
	show mount mnt
	echo '$ cat mnt/tags/base/memory >/dev/null'
	! { cat mnt/tags/base/memory >/dev/null; } 2>&1 || die "The damaged page was served"
	show verify base || status=$?
	((status == 3)) || die "verify ended with $status, not 3"

	heading "Import the good bytes again, which repairs it"
	show import ram base --add state=state
	show verify
	resume guest generation-3
	ask guest 5
	stop_guests
}

# note GUEST WORD: has the guest add the word to a file on its disk, and checks that file.
note() {
	local answer

	echo "echo $2 >>log; sync; echo 3 >/proc/sys/vm/drop_caches; cat log" >&"${to_serial[$1]}"
	read -r -t "$patience" -u "${from_serial[$1]}" answer || die "$1 did not answer"
	[[ $answer == "$3" ]] || die "$1 has '$answer' on its disk, not '$3'"
	echo "$1: on the disk: $answer"
}

fork_machine() {
	local qemu=(qemu-system-x86_64 -device vmgenid -drive "file=root.raw,format=raw,if=virtio")
	local before

	heading "Boot a guest with an ext4 disk, and capture memory and disk in one pause"
	truncate -s 64M root.raw
	/sbin/mkfs.ext4 -q root.raw
	boot original disk "${qemu[@]}"
	note original booted booted
	show capture --qmp original.qmp machine
	stop_guests
	before=$(cksum root.raw)

	heading "Fork it twice: each gets a clone of the disk"
	for n in 1 2; do
		echo "\$ layerfs restore machine -- ${qemu[*]} ..."
		start "fork-$n" disk "$LAYERFS" restore machine -- "${qemu[@]}"
		await_running "fork-$n"
		note "fork-$n" "fork-$n" "booted fork-$n"
	done
	[[ $(cksum root.raw) == "$before" ]] || die "A fork wrote to root.raw"
	echo "root.raw is unchanged"
}

prepare
scratch=$(mktemp -d -t layerfs-demo-XXXXXX)
cd "$scratch"
trap clean_up EXIT
export LAYERFS_STORE=$PWD/store

make_base
run_clones
run_siblings "from their flat files"
run_siblings "under 'layerfs run'" "$LAYERFS" run --
run_generations
refuse_damage
fork_machine
heading "Every checksum was right, and the damage was refused"
