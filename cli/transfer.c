#include "cli/transfer.h"

#include <inttypes.h>

#include "cli/interrupt.h"
#include "cli/output.h"

int check_remote(const char *text, const char *tag, struct layerfs_error *err)
{
	return layerfs_remote_check(text, tag, err) < 0 ? BAD_USAGE : 0;
}

void print_transfer(const struct invocation *call, const char *verb,
		    const struct layerfs_transfer_report *report)
{
	interruptible_end();
	if (call->json) {
		print_json(json_pack("{so sI sI sI}", "id", json_id(&report->id), "layers",
				     report->layers, "layers_moved", report->layers_moved, "bytes",
				     report->bytes));
		return;
	}
	print_note(call, "%s %" PRIu64 " of %s, %s", verb, report->layers_moved,
		   counted(report->layers, "layer").text, size_text(report->bytes).text);
	print_snapshot_id(call, &report->id);
}
