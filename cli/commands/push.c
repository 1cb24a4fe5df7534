#include "cli/store.h"
#include "cli/transfer.h"
#include "cli/values.h"

static int run_push(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const char *snapshot = call->operands[0], *remote = call->operands[1];
	struct layerfs_push_options options = {
		.secret = option_value(call, "secret"),
		.public_base = option_value(call, "public"),
		.flags = (option_given(call, "declassify") ? LAYERFS_PUSH_DECLASSIFY : 0) |
			 (option_given(call, "force") ? LAYERFS_PUSH_FORCE : 0) |
			 (option_given(call, "plain-http") ? LAYERFS_TRANSFER_PLAIN_HTTP : 0),
	};
	struct layerfs_transfer_report report;
	int ret = check_remote(remote, NULL, err) ?: parse_timeout(call, &options.timeout_ms, err);

	if (ret == 0 && options.public_base && !options.secret)
		ret = usage_error(err, "--public needs --secret FILE");
	if (ret == 0)
		ret = open_store(call, &store, err);
	if (ret == 0 && layerfs_tag_get(store, snapshot, &report.id, NULL) == 0)
		ret = check_remote(remote, snapshot, err);
	if (ret == 0)
		ret = layerfs_push(store, snapshot, remote, &options, &report, err);
	if (ret == 0)
		print_transfer(call, "sent", &report);
	return ret;
}

const struct command push_command = {
	.name = "push",
	.group = GROUP_SHARE,
	.summary = "send a snapshot to a registry, a bucket or a directory",
	.usage = "SNAPSHOT REMOTE",
	.description =
		"Checks and sends the layers that REMOTE lacks, then the snapshot's signatures, "
		"image trees and working sets, and sets the tag last. Run it again to go on after "
		"an interruption.\n" REMOTE_DESCRIPTION
		"Without :TAG or @ID, the snapshot keeps the tag by which it was named.\n"
		"With --secret, the remote learns only tags and sizes. The snapshot and all that "
		"descends from it are then confidential: a push without --secret refuses them.",
	.example = "layerfs push web oci://registry.example.com/vms/web:v1\n"
		   "layerfs push web s3://snapshots/prod:v1 --secret prod.secret",
	.options =
		(const struct command_option[]){
			{ .name = "force",
			  .help = "send every layer, to repair the remote's copy" },
			SECRET_OPTION,
			{ .name = "public",
			  .value = "BASE",
			  .completes = COMPLETE_TAG,
			  .help = "with --secret: leave the layers of BASE in the clear" },
			{ .name = "declassify",
			  .help = "send in the clear even what is confidential" },
			PLAIN_HTTP_OPTION,
			TIMEOUT_OPTION,
			{ 0 },
		},
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_TAG, COMPLETE_DIRECTORY },
	.run = run_push,
};
