#!/bin/sh
# Usage: private-symbols.sh ARCHIVE_OF_LIBLAYERFS... -- ARCHIVE_OF_LIBLAYERFS_ADMIN...
#
# liblayerfs-admin calls the internal functions of liblayerfs, so that a process has one copy of the
# store's code and caches. Exported under its own name, a function like write_all() would give way
# to a program's namesake. So these options for the linker join the two by __wrap_write_all.
set -eu

: >layerfs.rsp
: >layerfs-admin.rsp
{
	while [ "$1" != -- ]; do
		"$NM" --extern-only --defined-only "$1"
		shift
	done
	shift
	"$NM" --undefined-only "$@"
} | awk '
	NF == 3 && $3 !~ /^layerfs_/ { internal[$3] }
	NF == 2 && $2 in internal {
		print "--defsym=__wrap_" $2 "=" $2 >"layerfs.rsp"
		print "--wrap=" $2 >"layerfs-admin.rsp"
		delete internal[$2]
	}'
