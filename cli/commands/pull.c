#include "cli/store.h"
#include "cli/transfer.h"
#include "cli/values.h"

static int parse_mirrors(const struct invocation *call, struct remote_name *mirrors, size_t *count,
			 struct layerfs_error *err)
{
	for (const char *text; (text = option_value_at(call, "mirror", *count)); ++*count) {
		if (*count == MAX_MIRRORS)
			return usage_error(err, "a pull takes at most %d mirrors", MAX_MIRRORS);
		if (parse_remote(text, &mirrors[*count], err) < 0)
			return BAD_USAGE;
	}
	return 0;
}

static int parse_operands(const struct invocation *call, struct remote_name *remote,
			  struct layerfs_error *err)
{
	const char *tag = call->operands[1];

	if (parse_remote(call->operands[0], remote, err) < 0 || check_tag(tag, err) < 0)
		return BAD_USAGE;
	if (remote->tag[0] || remote->pinned)
		return 0;
	remote->tag_is_implied = true;
	return remote_name_set_tag(remote, tag, err) < 0 ? BAD_USAGE : 0;
}

static int load_trust(const struct invocation *call, struct trust *trust, struct layerfs_error *err)
{
	const char *path;
	int ret = 0;

	for (size_t i = 0; ret == 0 && (path = option_value_at(call, "trust", i)); i++)
		ret = trust_load(trust, path, err);
	return ret;
}

static int run_pull(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(trust_clear) struct trust trust = { 0 };
	struct remote_name remote, mirrors[MAX_MIRRORS];
	struct transfer_options options = {
		.lazy = option_given(call, "lazy"),
		.trust = option_given(call, "trust") ? &trust : NULL,
		.mirrors = mirrors,
	};
	struct transfer_report report;
	int ret = parse_operands(call, &remote, err);

	if (ret == 0)
		ret = parse_mirrors(call, mirrors, &options.mirror_count, err);
	if (ret == 0)
		ret = parse_transfer_options(call, &options, err);
	if (ret == 0)
		ret = load_trust(call, &trust, err);
	if (ret == 0)
		ret = open_store(call, &store, err);
	if (ret == 0)
		ret = remote_pull(store, &remote, call->operands[1], &options, &report, err);
	if (ret == 0)
		print_transfer(call, options.lazy ? "fetched the indexes of" : "fetched", &report);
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
