#include "cli/interrupt.h"
#include "cli/output.h"

static int run_id(const struct invocation *call, struct layerfs_error *err)
{
	json_auto_t *files = json_array();
	int failure = 0;

	(void)err;
	/* Like sha256sum, it goes on after a file that it cannot read. */
	for (char **path = call->operands; *path && !interrupting_signal(); path++) {
		struct layerfs_error cause;
		struct layerfs_progress *progress;
		struct layerfs_id id;
		int ret = interruptible_begin(call, &progress, &cause)
				  ?: layerfs_id_of_file(*path, progress, &id, &cause);

		interruptible_end();
		if (ret < 0) {
			print_error(cause.message);
			failure = cause.code;
		} else if (call->json) {
			json_append(&files, json_pack("{so so}", "name", json_text(*path), "id",
						      json_id(&id)));
		} else {
			printf("%s  %s\n", id_text(&id).text, printable(*path).text);
		}
	}
	if (call->json)
		print_json(json_pack("{sO}", "files", files));
	return interrupting_signal() ? -ECANCELED : failure;
}

const struct command id_command = {
	.name = "id",
	.group = GROUP_INSPECT,
	.summary = "print the Terrapin ID of plain files",
	.usage = "FILE...",
	.description =
		"Prints the Terrapin ID of the bytes of each FILE, where - is standard input. It "
		"skips holes, uses all cores and needs no store.\n"
		"The ID of a snapshot is that of its MANIFEST. The ID of a memory image is its "
		"name under images/ in a mount.",
	.example = "layerfs id guest.mem",
	.min_operands = 1,
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_FILE },
	.run = run_id,
};
