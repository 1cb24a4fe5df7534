#include <sys/auxv.h>

#include <layerfs/mount.h>

#include "cli/output.h"
#include "cli/store.h"

static bool names_snapshots(const struct layerfs_mount_options *options)
{
	for (const char *const *list = options->options; list && *list; list++)
		if (strstr(*list, "only="))
			return true;
	return options->only;
}

static int run_mount(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const struct layerfs_mount_options options = {
		.options = option_values(call, "options"),
		.only = option_values(call, "only"),
		.trust = option_value(call, "trust"),
		.program = (const char *)getauxval(AT_EXECFN), // NOLINT(performance-no-int-to-ptr)
		.flags = (option_given(call, "foreground") ? LAYERFS_MOUNT_FOREGROUND : 0) |
			 (option_given(call, "record") ? LAYERFS_MOUNT_RECORD : 0),
	};
	int ret = layerfs_mount_check(&options, err);

	if (ret < 0)
		return ret == -EINVAL ? BAD_USAGE : ret;
	ret = find_store(call->store,
			 names_snapshots(&options) ? MISSING_STORE_FAILS : MISSING_STORE_IS_CREATED,
			 NULL, &store, err);
	if (ret == 0 && layerfs_store_is_new(store))
		print_note(call, "there was no store at %s; made an empty one",
			   layerfs_store_path(store));
	return ret < 0 ? ret : layerfs_mount_serve(store, call->operands[0], &options, err);
}

const struct command mount_command = {
	.name = "mount",
	.group = GROUP_SERVE,
	.summary = "serve the snapshots of a store as files",
	.usage = "[-f] [-o OPTIONS] [--record] [--only SNAPSHOT]... MNT",
	.description =
		"Shows each snapshot as MNT/tags/TAG/ and MNT/snapshots/HEX/, for a VMM to map "
		"privately. Every page is checked before it is served. Returns once the mount "
		"answers. 'layerfs STORE MNT -o OPTIONS' is the same, as fstab calls it for the "
		"type fuse.layerfs.\n"
		"A crash of the daemon's worker is only a pause. SIGHUP moves the daemon to the "
		"program that is installed now. SIGTERM unmounts, and the daemon ends when the "
		"last VM has.\n"
		"OPTIONS, parted by commas, beside the usual ones of fstab:\n"
		"  allow_other      let other users in\n"
		"  ro               refuse writable opens (QEMU 7.2 then cannot start)\n"
		"  fetch_timeout=S  fail a read after S seconds of a remote's outage\n"
		"  fill             fetch the rest of lazy layers in the background\n"
		"  nolearn          do not learn working sets\n"
		"  noprefetch       do not prefetch them\n"
		"  threads=N        answer N requests at once\n"
		"  readahead=SIZE   read so much around a fault\n"
		"  max_read=SIZE    the largest single read\n"
		"  record, only=SNAPSHOT, trust=FILE   as the options below",
	.example = "layerfs mount /mnt/vms\n"
		   "layerfs mount -o allow_other --only web /srv/tenant/vms",
	.options =
		(const struct command_option[]){
			{ .name = "foreground",
			  .letter = 'f',
			  .help = "stay until unmounted, and log to standard error" },
			{ .name = "options",
			  .letter = 'o',
			  .value = "OPTIONS",
			  .repeats = true,
			  .help = "mount options, as above" },
			{ .name = "record",
			  .help = "save the pages that readers touch, to prefetch them later" },
			{ .name = "only",
			  .value = "SNAPSHOT",
			  .completes = COMPLETE_TAG,
			  .repeats = true,
			  .help = "hide the rest of the store; may be repeated" },
			{ .name = "trust",
			  .value = "FILE",
			  .completes = COMPLETE_FILE,
			  .help = "serve only what a public key in FILE has signed" },
			{ 0 },
		},
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_DIRECTORY },
	.run = run_mount,
};
