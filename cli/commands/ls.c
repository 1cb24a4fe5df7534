#include <layerfs/remote.h>

#include "cli/clones.h"
#include "cli/listing.h"
#include "cli/store.h"
#include "cli/tree.h"

/* A longer tag gets a line of its own on a terminal, and pushes its row out in a pipe. */
#define WIDEST_TAG_COLUMN 24
#define REMOTE_TIMEOUT_MS 3000
#define MOST_WARNINGS 5

struct table {
	struct layerfs_listing *listing;
	bool *unavailable; /* by snapshot: it needs a part of a lazy layer that no remote offers now
			    */
	size_t warnings;
};

static void table_free(struct table *table)
{
	layerfs_listing_free(table->listing);
	free(table->unavailable);
}

static json_t *json_table(const struct table *table, const char *store, bool with_stacks)
{
	const struct layerfs_listing *listing = table->listing;
	json_t *snapshots = json_array(), *damaged_tags = json_array();

	for (size_t i = 0; i < listing->snapshot_count; i++) {
		const struct layerfs_file_info *file = main_file(&listing->snapshots[i]);
		json_t *json = json_snapshot(&listing->snapshots[i]),
		       *stack = with_stacks ? json_array() : NULL;

		json_put(&json, "damaged", json_boolean(listing->snapshots[i].damaged));
		json_put(&json, "unavailable", json_boolean(table->unavailable[i]));
		for (size_t layer = 0; stack && layer < file->layer_count; layer++)
			json_append(&stack, json_id(&file->layers[layer]));
		if (with_stacks)
			json_put(&json, "stack", stack);
		json_append(&snapshots, json);
	}
	for (size_t i = 0; i < listing->tag_count; i++)
		if (!listing->tags[i].snapshot)
			json_append(&damaged_tags, json_text(listing->tags[i].name));
	return json_pack("{so sI so so}", "store", json_text(store), "stored_bytes",
			 listing->stored_bytes, "snapshots", snapshots, "damaged_tags",
			 damaged_tags);
}

static void print_row(const struct table *table, int tag_width, const char *tag,
		      const struct layerfs_snapshot_info *snapshot)
{
	if (strlen(tag) > WIDEST_TAG_COLUMN && isatty(STDOUT_FILENO)) {
		puts(tag);
		tag = "";
	}
	printf("%-*s  %-*s  ", tag_width, tag, shown_id_width(),
	       snapshot ? shown_id(&snapshot->id).text : "?");
	if (snapshot && !snapshot->damaged)
		printf("%8s  %6zu  %8s  %8s%s\n", size_text(snapshot->size).text,
		       (size_t)snapshot->layer_count, size_text(snapshot->own_bytes).text,
		       size_text(snapshot->shared_bytes).text,
		       table->unavailable[snapshot - table->listing->snapshots] ? "  unavailable"
										: "");
	else
		puts("damaged: run 'layerfs verify'");
}

static void print_table(const struct table *table)
{
	const struct layerfs_listing *listing = table->listing;
	size_t width = strlen("TAG");

	for (size_t i = 0; i < listing->tag_count; i++)
		width = MAX(width, MIN(strlen(listing->tags[i].name), WIDEST_TAG_COLUMN));
	printf("%-*s  %-*s  %8s  %6s  %8s  %8s\n", (int)width, "TAG", shown_id_width(), "ID",
	       "SIZE", "LAYERS", "ALONE", "SHARED");
	for (size_t i = 0; i < listing->tag_count; i++)
		print_row(table, (int)width, listing->tags[i].name, listing->tags[i].snapshot);
	for (size_t i = 0; i < listing->snapshot_count; i++)
		if (listing->snapshots[i].tag_count == 0)
			print_row(table, (int)width, UNTAGGED, &listing->snapshots[i]);
}

static int print_text(const struct invocation *call, const struct layerfs_store *store,
		      const struct table *table, struct layerfs_error *err)
{
	const struct layerfs_listing *listing = table->listing;
	int ret = 0;

	if (listing->snapshot_count == 0 && listing->tag_count == 0) {
		print_note(call, "%s %s; 'layerfs import' stores a snapshot",
			   layerfs_store_is_new(store) ? "there is no store at" : "no snapshots in",
			   layerfs_store_path(store));
		return 0;
	}
	if (option_given(call, "tree"))
		ret = tree_print(listing, err);
	else
		print_table(table);
	if (ret == 0 && isatty(STDOUT_FILENO))
		print_note(call, "%s in %s: %s on disk",
			   counted(listing->snapshot_count, "snapshot").text,
			   counted(listing->layer_count, "layer").text,
			   size_text(listing->stored_bytes).text);
	return ret;
}

static void mark_unavailable(void *context, const struct layerfs_damage *damage)
{
	struct table *table = context;

	if (table->warnings++ < MOST_WARNINGS)
		print_warning(NULL, damage->message);
	for (size_t i = 0; i < damage->hurt_count; i++)
		table->unavailable[layerfs_listing_snapshot(table->listing, &damage->hurts[i]) -
				   table->listing->snapshots] = true;
}

static int find_unavailable(const struct invocation *call, struct layerfs_store *store,
			    struct table *table, struct layerfs_error *err)
{
	const struct layerfs_check_options options = { .on_damage = mark_unavailable,
						       .context = table,
						       .timeout_ms = REMOTE_TIMEOUT_MS,
						       .flags = LAYERFS_CHECK_QUICK };
	struct layerfs_check_report report;
	int ret;

	table->unavailable = calloc(table->listing->snapshot_count + 1, sizeof(bool));
	if (!table->unavailable)
		return error_no_memory(err);
	ret = layerfs_check_remotes(store, table->listing, &options, &report, err);
	if (report.unasked)
		print_note(call, "there was no time to ask for %s; 'layerfs verify' does",
			   counted(report.unasked, "lazily pulled layer").text);
	return ret;
}

static int run_ls(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(table_free) struct table table = { 0 };
	const bool tags = option_given(call, "tags"), tree = option_given(call, "tree");
	const struct layerfs_list_options options = { .flags = tags ? LAYERFS_LIST_TAG_NAMES : 0 };
	int ret = tags && (call->json || tree)
			  ? usage_error(err, "--tags goes with neither --json nor --tree")
			  : open_store(call, &store, err);

	interruptible_end();
	if (ret == 0 && option_given(call, "clones"))
		return clones_print(call, store, err);
	if (ret == 0)
		ret = layerfs_list(store, &options, &table.listing, err)
			      ?: find_unavailable(call, store, &table, err);
	if (ret != 0)
		return ret;
	for (size_t i = 0; tags && i < table.listing->tag_count; i++)
		puts(table.listing->tags[i].name);
	if (call->json)
		print_json(json_table(&table, layerfs_store_path(store), tree));
	return tags || call->json ? 0 : print_text(call, store, &table, err);
}

static const struct command_option ls_options[] = {
	{ .name = "tree", .help = "draw which snapshots share which layers" },
	{ .name = "clones", .help = "list the clones instead" },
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
