#include "cli/store.h"
#include "cli/transfer.h"
#include "cli/values.h"

static int run_pull(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	const char *remote = call->operands[0], *tag = call->operands[1];
	const bool lazy = option_given(call, "lazy");
	struct parsed_tagging tagging;
	struct layerfs_pull_options options = {
		.tagging = &tagging.options,
		.trust = option_values(call, "trust"),
		.mirrors = option_values(call, "mirror"),
		.secret = option_value(call, "secret"),
		.flags = (lazy ? LAYERFS_PULL_LAZY : 0) |
			 (option_given(call, "plain-http") ? LAYERFS_TRANSFER_PLAIN_HTTP : 0),
	};
	struct layerfs_transfer_report report;
	int ret = parse_tagging(call, tag, &tagging, err) ?: check_remote(remote, tag, err);

	for (size_t i = 0; ret == 0 && options.mirrors && options.mirrors[i]; i++)
		ret = i < LAYERFS_MAX_MIRRORS ? check_remote(options.mirrors[i], NULL, err)
					      : usage_error(err, "a pull takes at most %d mirrors",
							    LAYERFS_MAX_MIRRORS);
	if (ret == 0)
		ret = parse_timeout(call, &options.timeout_ms, err)
			      ?: open_store(call, &store, err);
	if (ret == 0)
		ret = layerfs_pull(store, remote, tag, &options, &report, err);
	if (ret == 0)
		print_transfer(call, lazy ? "fetched the indexes of" : "fetched", &report);
	return ret;
}

const struct command pull_command = {
	.name = "pull",
	.group = GROUP_SHARE,
	.summary = "get a snapshot from a registry, a bucket or a web server",
	.usage = "[--lazy] REMOTE TAG",
	.description =
		"Fetches the layers that the store lacks, checks every byte against the snapshot's "
		"ID, and then moves TAG to it. Run it again to go on after an interruption, to "
		"complete a lazy pull, or to repair a damaged layer.\n" REMOTE_DESCRIPTION
		"A registry also takes @sha256:DIGEST, and a directory may be an OCI layout. "
		"With @ID, any other snapshot is refused. Without :TAG or @ID, the remote's tag is "
		"taken to be TAG.\n"
		"With --lazy, only the manifest and the indexes are fetched now. Pages are "
		"fetched, checked and kept when they are first read.",
	.example = "layerfs pull oci://registry.example.com/vms/web:v1 web\n"
		   "layerfs pull --lazy --trust keys.pem s3://snapshots/prod:v1 web",
	.options =
		(const struct command_option[]){
			{ .name = "lazy", .help = "fetch pages only when they are read" },
			{ .name = "trust",
			  .value = "FILE",
			  .completes = COMPLETE_FILE,
			  .repeats = true,
			  .help = "demand a signature by a public key in FILE; may be repeated" },
			{ .name = "mirror",
			  .value = "REMOTE",
			  .completes = COMPLETE_DIRECTORY,
			  .repeats = true,
			  .help = "ask this remote for layers first; may be repeated" },
			TAGGING_OPTIONS,
			SECRET_OPTION,
			PLAIN_HTTP_OPTION,
			TIMEOUT_OPTION,
			{ 0 },
		},
	.min_operands = 2,
	.max_operands = 2,
	.completes = { COMPLETE_DIRECTORY, COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_CREATED,
	.run = run_pull,
};
