#include "cli/listing.h"
#include "cli/output.h"
#include "cli/store.h"
#include "cli/values.h"
#include "layers/lazy/availability.h"

static const char *const object_names[] = {
	[AUDIT_LAYER] = "layer", [AUDIT_SNAPSHOT] = "snapshot",	  [AUDIT_TAG] = "tag",
	[AUDIT_IMAGE] = "image", [AUDIT_SIGNATURE] = "signature",
};

static json_t *json_finding(const struct audit_finding *finding, const struct catalog *catalog)
{
	json_t *hurts = json_array();

	for (size_t i = 0; i < finding->hurt.count; i++)
		json_append(
			&hurts,
			json_pack("{so so}", "id", json_id(&finding->hurt.items[i]), "tags",
				  json_tags(catalog_snapshot(catalog, &finding->hurt.items[i]))));
	return json_pack("{ss so so so}", "object", object_names[finding->object], "name",
			 json_text(finding->name), "message", json_text(finding->message), "hurts",
			 hurts);
}

static json_t *json_report(const struct audit_report *report, const struct catalog *catalog)
{
	json_t *damage = json_array();

	for (size_t i = 0; i < report->findings.count; i++)
		json_append(&damage, json_finding(&report->findings.items[i], catalog));
	return json_pack("{sb sI sI sI sI so}", "ok", report->findings.count == 0, "snapshots",
			 report->snapshots, "layers", report->layers, "pages", report->pages,
			 "remote_layers", report->remote_layers, "damage", damage);
}

static void print_finding(const struct audit_finding *finding, const struct catalog *catalog)
{
	puts(finding->message);
	for (size_t i = 0; i < finding->hurt.count; i++) {
		const struct layerfs_id *id = &finding->hurt.items[i];

		printf("  hurts %s  ", shown_id(id).text);
		print_tags(catalog_snapshot(catalog, id));
		putchar('\n');
	}
}

static void print_text(const struct invocation *call, const struct audit_report *report,
		       const struct catalog *catalog)
{
	for (size_t i = 0; i < report->findings.count; i++)
		print_finding(&report->findings.items[i], catalog);
	if (report->findings.count == 0 && !call->quiet)
		printf("ok: %s, %s, %s of pages\n", counted(report->snapshots, "snapshot").text,
		       counted(report->layers, "layer").text,
		       size_text(report->pages * PAGE_BYTES).text);
	if (report->remote_layers > 0)
		print_note(call,
			   "the pages of %s are not all here, and are checked as they are read",
			   counted(report->remote_layers, "lazily pulled layer").text);
}

static int resolve_all(const struct invocation *call, struct layerfs_store *store, id_list *ids,
		       struct layerfs_error *err)
{
	int ret = array_reserve(ids, call->operand_count) < 0 ? error_no_memory(err) : 0;

	for (char **name = call->operands; ret == 0 && *name; name++)
		ret = resolve_snapshot(store, *name, &ids->items[ids->count++], err);
	if (ret == 0)
		id_list_sort(ids);
	return ret;
}

static int verdict(const struct layerfs_store *store, const struct audit_report *report,
		   const struct availability *lazy, struct layerfs_error *err)
{
	size_t damaged = report->findings.count - lazy->gone - lazy->unreachable;

	if (damaged > 0)
		return error_set(err, -EBADMSG,
				 "%s in %s; to repair, import or pull the good bytes again",
				 counted(damaged, "damaged object").text, store->path);
	if (report->findings.count == 0)
		return 0;
	return error_set(err, lazy->gone ? -EBADMSG : -EHOSTUNREACH,
			 "the rest of %s cannot be fetched; mend the remote, or pull from another",
			 counted(report->findings.count, "lazily pulled layer").text);
}

static int run_verify(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(audit_report_free) struct audit_report report = { 0 };
	CLEANUP(catalog_free) struct catalog catalog = { 0 };
	CLEANUP(array_freep) id_list ids = { 0 };
	struct availability lazy = { call->operand_count ? &ids : NULL,
				     .timeout_ms = REMOTE_DEFAULT_TIMEOUT_MS };
	int ret = parse_timeout(call, &lazy.timeout_ms, err);

	if (ret < 0)
		return ret;
	ret = open_store(call, &store, err);
	if (ret == 0)
		ret = resolve_all(call, store, &ids, err);
	if (ret == 0 && store->is_new)
		print_note(call, "there is no store at %s", store->path);
	else if (ret == 0)
		ret = audit_store(store, lazy.snapshots, &report, err);
	if (ret == 0 && (report.findings.count > 0 || report.remote_layers > 0))
		ret = catalog_read(store, &catalog, err)
			      ?: availability_check(store, &catalog, &lazy, &report, err);
	if (ret < 0)
		return ret;

	work_end();
	if (call->json)
		print_json(json_report(&report, &catalog));
	else if (!store->is_new)
		print_text(call, &report, &catalog);
	return verdict(store, &report, &lazy, err);
}

const struct command verify_command = {
	.name = "verify",
	.group = GROUP_INSPECT,
	.summary = "check every stored byte",
	.usage = "[SNAPSHOT]...",
	.description =
		"Checks all bytes of each SNAPSHOT, or of the whole store, on all cores. It names "
		"each damaged layer, manifest, tag, image tree or signature with the snapshots "
		"that it hurts, and then exits with status 3. It does so too for a lazily pulled "
		"layer whose missing part its remotes no longer have; if they do not answer, the "
		"status is 1.\n"
		"Every read is checked anyway; verify finds damage before a VM does. Importing the "
		"good bytes again, over the same parent, repairs a layer.",
	.example = "layerfs verify base warm",
	.options = (const struct command_option[]){ FETCH_TIMEOUT_OPTION, { 0 } },
	.max_operands = ANY_NUMBER,
	.completes = { COMPLETE_TAG },
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_verify,
};
