#!/bin/bash
# Installs what is missing, builds, and measures layerfs beside its peers on a real guest's memory.
# Run it on an idle machine. It prints a table, and leaves the samples and a chart in build/bench.
#
#   tests/bench/run.sh                all groups of rows
#   tests/bench/run.sh store mount    only these
set -euo pipefail
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/../../scripts/setup.sh"

bench=$source_dir/tests/bench
out=$build_dir/bench
groups=("$@")
((${#groups[@]})) || groups=(store mount disk growth scale kvm qemu share remote encrypted traffic)
for group in "${groups[@]}"; do
	[[ -e $bench/${group}_rows.py ]] || die "There is no $bench/${group}_rows.py"
done

install_packages "${build_packages[@]}" "${guest_packages[@]}" "${test_packages[@]}" \
	squashfs-tools squashfuse time curl fio qemu-utils
build_project all
export LAYERFS_BUILD=$build_dir
python3 -B "$bench/guest_images.py" "$out/images"

status=0
: >"$out/rows.jsonl"
for group in "${groups[@]}"; do
	say "Measuring: $group"
	python3 -B "$bench/${group}_rows.py" "$out/images" >>"$out/rows.jsonl" || status=1
done
python3 -B "$bench/report.py" "$out/rows.jsonl" "$out/chart.svg"
exit $status
