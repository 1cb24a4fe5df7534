#include "fs/mount.h"
#include "cli/output.h"
#include "cli/store.h"

/* These are mount options too, for fstab. */
static const char *const valued_aliases[] = { "only", "trust" };

static int gather_options(const struct invocation *call, struct mount_options *options,
			  struct layerfs_error *err)
{
	const char *value;
	int ret = 0;

	mount_options_init(options);
	options->foreground = option_given(call, "foreground");
	options->record = option_given(call, "record");
	for (size_t i = 0; ret == 0 && (value = option_value_at(call, "options", i)); i++)
		ret = mount_options_parse(options, value, err);
	for (size_t alias = 0; alias < ARRAY_SIZE(valued_aliases); alias++) {
		const char *name = valued_aliases[alias];

		for (size_t i = 0; ret == 0 && (value = option_value_at(call, name, i)); i++)
			ret = mount_options_set(options, name, value, err);
	}
	return ret == -EINVAL ? BAD_USAGE : ret;
}

static int run_mount(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	static struct mount_options options;
	int ret = gather_options(call, &options, err);

	if (ret == 0)
		ret = find_store(call->store,
				 options.only_count ? MISSING_STORE_FAILS
						    : MISSING_STORE_IS_CREATED,
				 NULL, &store, err);
	if (ret == 0 && store->is_new)
		print_note(call, "there was no store at %s; made an empty one", store->path);
	return ret < 0 ? ret : mount_store(store, call->operands[0], &options, err);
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
		"  noprefetch       ignore recorded working sets\n"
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
