#include "verify/id.h"
#include "cli/output.h"
#include "cli/work.h"
#include "layers/write/input.h"
#include "support/cleanup.h"
#include "verify/terrapin.h"

static int identify(const struct invocation *call, const char *path, struct layerfs_id *id,
		    struct layerfs_error *err)
{
	CLEANUP(closep) int fd = input_open_path(path, err);
	int ret;

	if (fd < 0)
		return fd;
	ret = terrapin_id_of_fd(fd, work_begin(call), id, err);
	work_end();
	return ret < 0 ? error_context(err, ret, "%s", path) : 0;
}

static int run_id(const struct invocation *call, struct layerfs_error *err)
{
	json_auto_t *files = json_array();
	int failure = 0;

	(void)err;
	/* Like sha256sum, it goes on after a file that it cannot read. */
	for (char **path = call->operands; *path && !work_signal(); path++) {
		struct layerfs_error cause;
		struct layerfs_id id;

		if (identify(call, *path, &id, &cause) < 0) {
			print_error(cause.message);
			failure = cause.code;
		} else if (call->json) {
			json_append(&files, json_pack("{so so}", "name", json_text(*path), "id",
						      json_id(&id)));
		} else {
			printf(ID_PREFIX "%s  %s\n", id_hex(&id).text, printable(*path).text);
		}
	}
	if (call->json)
		print_json(json_pack("{sO}", "files", files));
	return work_signal() ? -ECANCELED : failure;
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
