#include "cli/transfer.h"

#include <inttypes.h>

#include "cli/output.h"
#include "cli/values.h"
#include "cli/work.h"
#include "layers/lazy/lazy.h"
#include "layers/remote/backends/remote.h"
#include "support/address.h"

/* True if @text is oci:DIR, as skopeo takes it, and DIR is such a layout. */
static bool parse_oci_layout(const char *text, struct remote_name *name)
{
	if (!string_starts(text, OCI_LAYOUT_PREFIX) || string_starts(text, "oci://"))
		return false;
	text += strlen(OCI_LAYOUT_PREFIX);
	return remote_name_parse(text, strlen(text), name, NULL) == 0 &&
	       name->kind == REMOTE_DIRECTORY && is_oci_layout(name->location);
}

int parse_remote(const char *text, struct remote_name *name, struct layerfs_error *err)
{
	const bool is_url = string_starts(text + strcspn(text, ": \t/"), "://");
	struct address meant;

	if (parse_oci_layout(text, name))
		return 0;
	if (!is_url && address_is_likely(text, &meant))
		return usage_error(err,
				   "that remote would be a local directory; did you mean %s? For "
				   "a directory, put ./ before its name",
				   meant.url);
	return remote_name_parse(text, strlen(text), name, err) < 0 ? BAD_USAGE : 0;
}

int parse_transfer_options(const struct invocation *call, struct transfer_options *options,
			   struct layerfs_error *err)
{
	options->plain_http = option_given(call, "plain-http");
	options->timeout_ms = REMOTE_DEFAULT_TIMEOUT_MS;
	return parse_timeout(call, &options->timeout_ms, err);
}

void print_transfer(const struct invocation *call, const char *verb,
		    const struct transfer_report *report)
{
	work_end();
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
