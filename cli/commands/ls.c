#include <time.h>

#include <layerfs/remote.h>

#include "cli/clones.h"
#include "cli/listing.h"
#include "cli/remote.h"
#include "cli/store.h"
#include "cli/tree.h"
#include "cli/values.h"

/* A longer tag gets a line of its own on a terminal, and pushes its row out in a pipe. */
#define WIDEST_TAG_COLUMN 22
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
		json_t *json, *stack;

		if (listing->snapshots[i].left_out)
			continue;
		json = json_snapshot(listing, &listing->snapshots[i]);
		stack = with_stacks ? json_array() : NULL;
		json_put(&json, "damaged", json_boolean(listing->snapshots[i].damaged));
		json_put(&json, "encrypted", json_boolean(listing->snapshots[i].encrypted));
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

static struct phrase age_text(uint64_t since_us)
{
	const long long seconds = MAX(0, time(NULL) - (long long)(since_us / 1000000));
	const int unit = (seconds >= 60) + (seconds >= 3600) + (seconds >= 86400);
	struct phrase out = { "-" };

	if (since_us)
		snprintf(out.text, sizeof(out.text), "%lld%c",
			 seconds / (int[]){ 1, 60, 3600, 86400 }[unit], "smhd"[unit]);
	return out;
}

static void print_row(const struct table *table, int tag_width, const struct layerfs_tag_info *tag)
{
	const struct layerfs_snapshot_info *snapshot = tag->snapshot;
	const char *name = tag->name;

	if (strlen(name) > WIDEST_TAG_COLUMN && isatty(STDOUT_FILENO)) {
		puts(name);
		name = "";
	}
	printf("%-*s  %-*s  ", tag_width, name, shown_id_width(),
	       snapshot ? shown_id(&snapshot->id).text : "?");
	if (!snapshot || snapshot->damaged) {
		puts("damaged: run 'layerfs verify'");
		return;
	}
	printf("%8s  %6zu  %8s  %8s  %4s",
	       snapshot->encrypted ? "?" : size_text(snapshot->size).text,
	       (size_t)snapshot->layer_count, size_text(snapshot->own_bytes).text,
	       size_text(snapshot->shared_bytes).text, age_text(tag->tagged_us).text);
	print_labels("  ", tag->labels, tag->label_count);
	fputs(snapshot->encrypted ? "  encrypted" : "", stdout);
	puts(table->unavailable[snapshot - table->listing->snapshots] ? "  unavailable" : "");
}

static void print_table(const struct table *table)
{
	const struct layerfs_listing *listing = table->listing;
	size_t width = strlen("TAG");
	const char *labels = "";

	for (size_t i = 0; i < listing->snapshot_count; i++)
		if (listing->snapshots[i].label_count > 0)
			labels = "  LABELS";
	for (size_t i = 0; i < listing->tag_count; i++)
		width = MAX(width, MIN(strlen(listing->tags[i].name), WIDEST_TAG_COLUMN));
	printf("%-*s  %-*s  %8s  %6s  %8s  %8s  %4s%s\n", (int)width, "TAG", shown_id_width(), "ID",
	       "SIZE", "LAYERS", "ALONE", "SHARED", "AGE", labels);
	for (size_t i = 0; i < listing->tag_count; i++)
		print_row(table, (int)width, &listing->tags[i]);
	for (size_t i = 0; i < listing->snapshot_count; i++) {
		const struct layerfs_snapshot_info *snapshot = &listing->snapshots[i];

		if (snapshot->tag_count == 0 && !snapshot->left_out)
			print_row(table, (int)width,
				  &(struct layerfs_tag_info){
					  UNTAGGED, snapshot, snapshot->created_us,
					  snapshot->labels, .label_count = snapshot->label_count });
	}
}

static int print_text(const struct invocation *call, const struct layerfs_store *store,
		      const struct table *table, struct layerfs_error *err)
{
	const struct layerfs_listing *listing = table->listing;
	int ret = 0;

	if (listing->snapshot_count == 0 && listing->tag_count == 0) {
		print_note(call, "%s %s; 'layerfs %s' stores a snapshot",
			   layerfs_store_is_new(store) ? "there is no store at" : "no snapshots in",
			   layerfs_store_path(store), call->operand_count ? "push" : "import");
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

static int open_operand(const struct invocation *call, struct layerfs_store **store,
			struct layerfs_error *err)
{
	if (call->operand_count > 0 && option_given(call, "clones"))
		return usage_error(err, "a remote has no clones");
	return call->operand_count > 0 ? open_remote(call, 0, store, NULL, err)
				       : open_store(call, store, err);
}

static int run_ls(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(table_free) struct table table = { 0 };
	const bool tags = option_given(call, "tags"), tree = option_given(call, "tree");
	struct layerfs_selector selector;
	const struct layerfs_list_options options = { .selector = &selector,
						      .flags = tags ? LAYERFS_LIST_TAG_NAMES : 0 };
	int ret = tags && (call->json || tree)
			  ? usage_error(err, "--tags goes with neither --json nor --tree")
			  : parse_selector(call, &selector, err) ?: open_operand(call, &store, err);

	interruptible_end();
	if (ret == 0 && option_given(call, "clones"))
		return selector.labels || selector.older_than_us
			       ? usage_error(err, "clones have neither labels nor an age")
			       : clones_print(call, store, err);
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
	{ .name = "tree", .help = "draw which snapshot descends from which" },
	{ .name = "clones", .help = "list the clones instead" },
	{ .name = "tags", .help = "print the tags alone, one on each line" },
	SELECTOR_OPTIONS,
	REMOTE_OPTIONS,
	{ 0 },
};

const struct command ls_command = {
	.name = "ls",
	.group = GROUP_INSPECT,
	.summary = "list the snapshots, with what each costs and shares",
	.usage = "[OPTION]... [REMOTE]",
	.description =
		"Lists each tag, then each snapshot that has none. SIZE is the length of its "
		"files. ALONE is the disk space that no other snapshot uses, which deleting it "
		"would free. SHARED is that of its other layers. On a terminal IDs are cut short. "
		"A lazily pulled snapshot is marked unavailable if no remote offers its rest.\n"
		"The tree has a line for each snapshot, with the top layer of its memory or "
		"longest "
		"file. Each descends from the one that its line leads up to. A ring stands for "
		"ancestors that are gone or not selected.\n" REMOTE_OPERAND_DESCRIPTION,
	.example = "layerfs ls --tree",
	.options = ls_options,
	.max_operands = 1,
	.missing_store = MISSING_STORE_IS_EMPTY,
	.run = run_ls,
};
