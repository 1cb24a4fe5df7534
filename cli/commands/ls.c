#include "cli/listing.h"
#include "cli/output.h"
#include "cli/store.h"
#include "cli/tree.h"
#include "layers/lazy/availability.h"

/* A longer tag gets a line of its own on a terminal, and pushes its row out in a pipe. */
#define WIDEST_TAG_COLUMN 24
#define REMOTE_TIMEOUT_MS 3000
#define MOST_WARNINGS 5

static const struct catalog_snapshot *tagged(const struct catalog *catalog, const struct tag *tag)
{
	return tag->damaged ? NULL : catalog_snapshot(catalog, &tag->id);
}

static json_t *json_stack(const struct manifest_entry *file)
{
	json_t *stack = json_array();

	for (size_t i = 0; file && i < file->layer_count; i++)
		json_append(&stack, json_id(&file->layers[i]));
	return stack;
}

static json_t *json_catalog(const struct layerfs_store *store, const struct catalog *catalog,
			    const id_list *unavailable, bool with_stacks)
{
	json_t *snapshots = json_array(), *damaged_tags = json_array();

	for (size_t i = 0; i < catalog->snapshot_ids.count; i++) {
		const struct catalog_snapshot *snapshot = &catalog->snapshots[i];
		json_t *json = json_snapshot(snapshot);

		json_put(&json, "damaged", json_boolean(!snapshot->manifest));
		json_put(&json, "unavailable",
			 json_boolean(id_list_find(unavailable, &snapshot->id)));
		if (with_stacks)
			json_put(&json, "stack", json_stack(main_file(snapshot->manifest)));
		json_append(&snapshots, json);
	}
	for (size_t i = 0; i < catalog->tags.count; i++)
		if (!tagged(catalog, &catalog->tags.items[i]))
			json_append(&damaged_tags, json_text(catalog->tags.items[i].name));
	return json_pack("{so sI so so}", "store", json_text(store->path), "stored_bytes",
			 catalog->stored_bytes, "snapshots", snapshots, "damaged_tags",
			 damaged_tags);
}

static void print_row(int tag_width, const char *tag, const struct catalog_snapshot *snapshot,
		      const id_list *unavailable)
{
	if (strlen(tag) > WIDEST_TAG_COLUMN && isatty(STDOUT_FILENO)) {
		puts(tag);
		tag = "";
	}
	printf("%-*s  %-*s  ", tag_width, tag, shown_id_width(),
	       snapshot ? shown_id(&snapshot->id).text : "?");
	if (snapshot && snapshot->manifest)
		printf("%8s  %6zu  %8s  %8s%s\n", size_text(snapshot->length).text,
		       snapshot->manifest->layer_count, size_text(snapshot->own_bytes).text,
		       size_text(snapshot->shared_bytes).text,
		       id_list_find(unavailable, &snapshot->id) ? "  unavailable" : "");
	else
		puts("damaged: run 'layerfs verify'");
}

static void print_table(const struct catalog *catalog, const id_list *unavailable)
{
	size_t width = strlen("TAG");

	for (size_t i = 0; i < catalog->tags.count; i++)
		width = MAX(width, MIN(strlen(catalog->tags.items[i].name), WIDEST_TAG_COLUMN));
	printf("%-*s  %-*s  %8s  %6s  %8s  %8s\n", (int)width, "TAG", shown_id_width(), "ID",
	       "SIZE", "LAYERS", "ALONE", "SHARED");
	for (size_t i = 0; i < catalog->tags.count; i++)
		print_row((int)width, catalog->tags.items[i].name,
			  tagged(catalog, &catalog->tags.items[i]), unavailable);
	for (size_t i = 0; i < catalog->snapshot_ids.count; i++)
		if (catalog->snapshots[i].tag_count == 0)
			print_row((int)width, UNTAGGED, &catalog->snapshots[i], unavailable);
}

static int print_text(const struct invocation *call, const struct layerfs_store *store,
		      const struct catalog *catalog, const id_list *unavailable,
		      struct layerfs_error *err)
{
	int ret = 0;

	if (catalog->snapshot_ids.count == 0 && catalog->tags.count == 0) {
		print_note(call, "%s %s; 'layerfs import' stores a snapshot",
			   store->is_new ? "there is no store at" : "no snapshots in", store->path);
		return 0;
	}
	if (option_given(call, "tree"))
		ret = tree_print(catalog, err);
	else
		print_table(catalog, unavailable);
	if (ret == 0 && isatty(STDOUT_FILENO))
		print_note(call, "%s in %s: %s on disk",
			   counted(catalog->snapshot_ids.count, "snapshot").text,
			   counted(catalog->layer_ids.count, "layer").text,
			   size_text(catalog->stored_bytes).text);
	return ret;
}

/* Completion calls this on every key press, so it reads no manifest. */
static int print_tag_names(const struct invocation *call, const struct layerfs_store *store,
			   struct layerfs_error *err)
{
	CLEANUP(tag_list_free) tag_list tags = { 0 };
	int ret;

	if (call->json || option_given(call, "tree"))
		return usage_error(err, "--tags goes with neither --json nor --tree");
	ret = tag_list_read(store, &tags, err);
	for (size_t i = 0; ret == 0 && i < tags.count; i++)
		puts(tags.items[i].name);
	return ret;
}

/* The snapshots that need a part of a lazy layer which no remote offers now. */
static int find_unavailable(const struct invocation *call, struct layerfs_store *store,
			    const struct catalog *catalog, id_list *snapshots,
			    struct layerfs_error *err)
{
	struct availability lazy = { .timeout_ms = REMOTE_TIMEOUT_MS, .is_quick = true };
	CLEANUP(audit_report_free) struct audit_report report = { 0 };
	int ret = availability_check(store, catalog, &lazy, &report, err);
	size_t sorted = 0;

	for (size_t i = 0; ret == 0 && i < report.findings.count; i++) {
		const struct audit_finding *finding = &report.findings.items[i];

		if (i < MOST_WARNINGS)
			print_warning(finding->message);
		if (id_list_merge(snapshots, &sorted, finding->hurt.items, finding->hurt.count) < 0)
			ret = error_no_memory(err);
	}
	id_list_sort(snapshots);
	if (lazy.unasked)
		print_note(call, "there was no time to ask for %s; 'layerfs verify' does",
			   counted(lazy.unasked, "lazily pulled layer").text);
	return ret;
}

static int run_ls(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(catalog_free) struct catalog catalog = { 0 };
	CLEANUP(array_freep) id_list unavailable = { 0 };
	int ret = open_store(call, &store, err);

	if (ret < 0)
		return ret;
	work_end();
	if (option_given(call, "tags"))
		return print_tag_names(call, store, err);
	ret = catalog_read(store, &catalog, err)
		      ?: find_unavailable(call, store, &catalog, &unavailable, err);
	if (ret < 0)
		return ret;
	if (!call->json)
		return print_text(call, store, &catalog, &unavailable, err);
	print_json(json_catalog(store, &catalog, &unavailable, option_given(call, "tree")));
	return 0;
}

static const struct command_option ls_options[] = {
	{ .name = "tree", .help = "draw which snapshots share which layers" },
	{ .name = "tags", .help = "print the tags alone, one on each line" },
	{ 0 },
};

const struct command ls_command = {
	.name = "ls",
	.group = GROUP_INSPECT,
	.summary = "list the snapshots, with what each costs and shares",
	.usage = "[OPTION]...",
	.description =
		"Lists each tag, then each snapshot that has none. SIZE is the length of its "
		"files. ALONE is the disk space that no other snapshot uses, which deleting it "
		"would free. SHARED is that of its other layers. On a terminal IDs are cut short. "
		"A lazily pulled snapshot is marked unavailable if no remote offers its rest.\n"
		"The tree has a line for each layer of the file memory, or of a snapshot's longest "
		"file. Each layer lies on the one that its line leads up to, and names the "
		"snapshots that end with it.",
	.example = "layerfs ls --tree",
	.options = ls_options,
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_ls,
};
