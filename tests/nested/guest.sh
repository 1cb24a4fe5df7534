# shellcheck shell=bash disable=SC2154
# Runs in the nested guest, after run.sh has put its variables in front. A skip is a failure here.
export PATH=/usr/bin:/usr/sbin HOME=/tmp LANG=C.UTF-8
export LAYERFS_SWAP=1 # tests may add swap space here, which they must not do to a host
export LAYERFS_WITHOUT="qemu-system-x86_64 docker-registry" # the skips that are allowed

mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t fusectl fusectl /sys/fs/fuse/connections
mkdir /dev/shm /dev/pts
mount -t tmpfs shm /dev/shm
mount -t devpts pts /dev/pts
ln -s /proc/self/fd /dev/fd
busybox ip link set lo up
chmod 666 /dev/fuse /dev/kvm
chmod 1777 /tmp /var/tmp
chmod u+s /usr/bin/fusermount3

# The second CPU starts only when the kernel has done patching itself.
python3 -B "$LAYERFS_SOURCE/tests/nested/hold_kvm.py" || exit
echo 1 >/sys/devices/system/cpu/cpu1/online || exit

# Each thread of each program: its state, its ticks in user and kernel mode, and where it waits.
show_threads() {
	local task stat

	for task in /proc/[0-9]*/task/*; do
		[[ -e $task/exe && $(<"$task/comm") != guest.sh ]] || continue
		read -ra stat < <(sed 's/.*) //' "$task/stat")
		echo "${task#/proc/} $(<"$task/comm") ${stat[0]} ${stat[11]}+${stat[12]}" \
			"$(sed -E 's/.* (.*)\+.*/\1/' "$task/stack" | head -8 | tr '\n' ' ')"
	done 2>/dev/null
}

# give_up PID: says where a test stands, and ends it. One that is stuck in the kernel stays behind.
give_up() {
	echo $'\n'"--- not done after $LAYERFS_TEST_SECONDS s"
	show_threads
	grep -sH . /sys/fs/fuse/connections/*/waiting
	echo l >/proc/sysrq-trigger # logs the stacks of the threads that are running
	dmesg --notime --read-clear | grep -v ' ? ' | tail -100
	kill -ABRT "$1" # Python prints its own
	sleep 2
	kill -KILL -- "-$1" 2>/dev/null
}

run_test() {
	local command pid

	case $1 in
	e2e/*) command=(python3 -B -X faulthandler "$LAYERFS_SOURCE/tests/$1.py") ;;
	unit/*) command=("./${1#unit/}") ;;
	*) command=("./${1//\//_}") ;;
	esac
	set -m # a process group of its own, and signals that are not ignored
	"${command[@]}" </dev/null &
	pid=$!
	set +m
	if timeout "$LAYERFS_TEST_SECONDS" tail --pid=$pid -f /dev/null; then
		wait $pid
	else
		give_up $pid
		return 1
	fi
}

# Runs each test that no other worker has taken.
work() {
	local test folder result

	for test in "${tests[@]}"; do
		folder=/run/tests/${test//\//_}
		mkdir "$folder" 2>/dev/null || continue
		echo "=== $test starts"
		SECONDS=0 result=passed
		run_test "$test" >>"$folder/output" 2>&1 || result=FAILED
		printf '%-24s %s %4d s\n' "$test" $result $SECONDS >"$folder/result"
		flock /run/tests cat "$folder/output" "$folder/result"
	done
}

cd "$LAYERFS_BUILD/tests" || exit
mkdir /run/tests
while sleep 60; do
	echo "=== $SECONDS s have passed"
done &
workers=()
while ((${#workers[@]} < LAYERFS_JOBS)); do
	work &
	workers+=($!)
done
wait "${workers[@]}"

echo "=== On Linux $(uname -r), after $SECONDS s:"
results=$(cat /run/tests/*/result)
passed=$(grep -c ' passed ' <<<"$results")
echo "$results"
echo "nested: $passed passed, $((${#tests[@]} - passed)) failed"
busybox poweroff -f
