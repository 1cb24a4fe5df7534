#include <layerfs/remote.h>

#include "cli/command.h"

static int run_keygen(const struct invocation *call, struct layerfs_error *err)
{
	return layerfs_keygen(call->operands[0], err);
}

const struct command keygen_command = {
	.name = "keygen",
	.group = GROUP_SHARE,
	.summary = "make a secret, to encrypt what is pushed",
	.usage = "FILE",
	.description =
		"Writes a new secret to FILE, which only its owner can read. It never "
		"overwrites a file. Give it to push and pull with --secret, and keep a copy: "
		"without it, nobody can read what it has encrypted.",
	.example = "layerfs keygen acme.secret\n"
		   "layerfs push vm s3://snapshots/acme --secret acme.secret",
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_FILE },
	.run = run_keygen,
};
