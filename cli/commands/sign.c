#include "cli/store.h"

static int run_sign(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	const char *key = option_value(call, "key");
	int ret = key ? open_snapshot(call, call->operands[0], &opened, err)
		      : usage_error(err, "sign needs --key FILE");

	/* The key may come from a pipe that stalls. */
	let_signals_kill();
	return ret < 0 ? ret : layerfs_sign(opened.snapshot, key, err);
}

static const struct command_option sign_options[] = {
	{ .name = "key",
	  .value = "FILE",
	  .help = "an Ed25519 private key, in PEM; FILE may be a pipe",
	  .completes = COMPLETE_FILE },
	{ 0 },
};

const struct command sign_command = {
	.name = "sign",
	.group = GROUP_SHARE,
	.summary = "sign a snapshot, for hosts that trust the key",
	.usage = "SNAPSHOT --key FILE",
	.description =
		"Signs the ID of SNAPSHOT, which covers all of its bytes. The signature is kept "
		"beside those of other keys, changes no ID, and travels with push and pull. Given "
		"the public key with --trust, mount and pull accept only what it has signed.\n"
		"A signature does not cover a tag: whoever can move one can offer an older signed "
		"snapshot under it.",
	.example = "openssl genpkey -algorithm ed25519 -out key.pem\n"
		   "openssl pkey -in key.pem -pubout -out trusted.pem\n"
		   "layerfs sign warm --key key.pem",
	.options = sign_options,
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run_sign,
};
