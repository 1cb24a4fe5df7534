#include <inttypes.h>

#include "cli/listing.h"
#include "cli/output.h"
#include "cli/store.h"
#include "layers/records/image_record.h"
#include "layers/records/signature.h"
#include "layers/records/working_set.h"

struct report {
	const struct invocation *call;
	struct layerfs_store *store;
	const struct catalog *catalog;
	signer_list signers;
	struct image_record images;
	size_t next_image;
	int failure; /* to read some part; the rest is still worth showing */
};

static void report_free(struct report *report)
{
	free(report->signers.items);
	image_record_destroy(&report->images);
}

static void note_failure(struct report *report, const struct layerfs_error *cause)
{
	print_error(cause->message);
	report->failure = cause->code;
}

static void load_records(struct report *report, const struct manifest *manifest)
{
	struct layerfs_error cause;
	int ret = signers_load(&report->signers, report->store, &manifest->id, &cause);

	if (ret < 0)
		note_failure(report, &cause);
	if (ret > 0)
		print_warning("a stored signature does not hold; sign or pull the snapshot again");
	ret = image_record_load(&report->images, report->store, manifest, &cause);
	if (ret < 0 && ret != -ENOENT)
		note_failure(report, &cause);
	if (ret < 0)
		report->images.trees.count = 0;
}

/* The files come in the order of the record. NULL if the snapshot has none. */
static const struct layerfs_id *next_image(struct report *report)
{
	if (report->next_image == report->images.trees.count)
		return NULL;
	return &report->images.trees.items[report->next_image++].id;
}

static json_t *json_layer(const struct layerfs_id *id, const struct catalog_layer *cost,
			  struct layer *layer)
{
	json_t *json = json_pack("{so sI sI sb sb}", "id", json_id(id), "stored_bytes",
				 cost->stored_bytes, "snapshots", (json_int_t)cost->users, "whole",
				 cost->whole, "damaged", !layer);

	if (layer)
		json_object_update_new(
			json,
			json_pack("{sI sI sI ss}", "data_pages", layer->index.data_pages,
				  "zero_pages", layer->zero_pages, "copy_pages", layer->copy_pages,
				  "compression",
				  compression_text(layer_stored_header(layer).compression).text));
	return json;
}

static void print_layer_row(const struct layerfs_id *id, const struct catalog_layer *cost,
			    struct layer *layer)
{
	printf("  %s  ", shown_id(id).text);
	if (!layer) {
		puts("damaged");
		return;
	}
	printf("%8s  %8s  %8s  %8s  %-7s  %5zu%s\n",
	       size_text(layer->index.data_pages * PAGE_BYTES).text,
	       size_text(layer->zero_pages * PAGE_BYTES).text,
	       size_text(layer->copy_pages * PAGE_BYTES).text, size_text(cost->stored_bytes).text,
	       compression_text(layer_stored_header(layer).compression).text, cost->users,
	       cost->whole ? "" : "  lazy");
}

static void print_layers(struct report *report, const struct manifest_entry *file, json_t **json)
{
	for (size_t i = 0; i < file->layer_count; i++) {
		CLEANUP(layer_unrefp) struct layer *layer = NULL;
		const struct layerfs_id *id = &file->layers[i];
		struct layerfs_error cause;

		if (layer_open(report->store, id, &layer, BLOB_WAIT, &cause) < 0)
			note_failure(report, &cause);
		if (report->call->json)
			json_append(json,
				    json_layer(id, catalog_layer(report->catalog, id), layer));
		else
			print_layer_row(id, catalog_layer(report->catalog, id), layer);
	}
}

/* It is only a hint, so a damaged one is no failure. */
static json_t *print_working_set(const struct report *report, const struct manifest_entry *file)
{
	CLEANUP(working_set_closep) struct working_set *set = NULL;
	const struct layerfs_id *owner = working_set_owner(report->store, file);
	bool inherited = owner && !id_equal(owner, &file->layers[file->layer_count - 1]);
	struct layerfs_error cause;
	int ret = working_set_open(report->store, file, &set, &cause);

	if (ret < 0 && ret != -ENOENT)
		print_warning(cause.message);
	if (report->call->json)
		return ret < 0 ? json_null()
			       : json_pack("{sI sI sb}", "pages", (json_int_t)set->count,
					   "stored_bytes", set->stored_bytes, "inherited",
					   inherited);
	if (ret == 0)
		printf("  working set: %s (%s), %s on disk%s\n", counted(set->count, "page").text,
		       size_text(set->count * PAGE_BYTES).text, size_text(set->stored_bytes).text,
		       inherited ? ", inherited" : "");
	return NULL;
}

static json_t *json_file(struct report *report, const struct manifest_entry *file)
{
	json_t *set = print_working_set(report, file), *layers = json_array();

	print_layers(report, file, &layers);
	return json_pack("{so sI so so so}", "name", json_text(file->path), "size", file->length,
			 "image", json_id(next_image(report)), "working_set", set, "layers",
			 layers);
}

static json_t *json_report(struct report *report, const struct catalog_snapshot *snapshot)
{
	const struct manifest *manifest = snapshot->manifest;
	json_t *json = json_snapshot(snapshot), *signers = json_array(), *files = json_array();

	for (size_t i = 0; i < report->signers.count; i++)
		json_append(&signers,
			    json_text(public_key_text(&report->signers.items[i].key).text));
	for (size_t i = 0; i < manifest->entry_count; i++)
		if (!manifest->entries[i].is_directory)
			json_append(&files, json_file(report, &manifest->entries[i]));
	json_put(&json, "signed_by", signers);
	json_put(&json, "files", files);
	return json;
}

static void print_file(struct report *report, const struct manifest_entry *file)
{
	const struct layerfs_id *image = next_image(report);

	printf("\n%s: %s (%" PRIu64 " bytes)\n", printable(file->path).text,
	       size_text(file->length).text, file->length);
	if (image)
		printf("  image: %s%s\n", isatty(STDOUT_FILENO) ? "" : ID_PREFIX,
		       id_hex(image).text);
	print_working_set(report, file);
	if (file->layer_count > 0)
		printf("  %-*s  %8s  %8s  %8s  %8s  %-7s  %5s\n", shown_id_width(), "LAYER", "DATA",
		       "ZERO", "COPY", "STORED", "AS", "USERS");
	print_layers(report, file, NULL);
}

static void print_text(struct report *report, const struct catalog_snapshot *snapshot)
{
	const struct manifest *manifest = snapshot->manifest;

	printf(ID_PREFIX "%s\ntags:    ", id_hex(&snapshot->id).text);
	print_tags(snapshot);
	printf("\nsize:    %s\n", size_text(snapshot->length).text);
	printf("on disk: %s alone, %s shared with other snapshots\n",
	       size_text(snapshot->own_bytes).text, size_text(snapshot->shared_bytes).text);
	for (size_t i = 0; i < report->signers.count; i++)
		printf("signed:  %s\n", public_key_text(&report->signers.items[i].key).text);
	for (size_t i = 0; i < manifest->entry_count; i++)
		if (!manifest->entries[i].is_directory)
			print_file(report, &manifest->entries[i]);
}

static int run_show(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	CLEANUP(lazy_detachp) struct lazy *lazy = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	CLEANUP(catalog_free) struct catalog catalog = { 0 };
	CLEANUP(report_free) struct report report = { .call = call, .catalog = &catalog };
	const struct catalog_snapshot *listed;
	int ret = open_fetching_store(call, &store, &lazy, err);

	work_end();
	if (ret == 0)
		ret = open_snapshot(store, call->operands[0], &snapshot, err);
	if (ret == 0)
		ret = catalog_read(store, &catalog, err);
	if (ret < 0)
		return ret;
	listed = catalog_snapshot(&catalog, layerfs_snapshot_id(snapshot));
	if (!listed || !listed->manifest)
		return error_set(err, -EBADMSG, "the manifest of %s changed while it was read",
				 call->operands[0]);

	report.store = store;
	load_records(&report, listed->manifest);
	if (call->json)
		print_json(json_report(&report, listed));
	else
		print_text(&report, listed);
	return report.failure;
}

const struct command show_command = {
	.name = "show",
	.group = GROUP_INSPECT,
	.summary = "describe a snapshot, its files and their layers",
	.usage = "SNAPSHOT",
	.description =
		"Prints the ID and the tags of SNAPSHOT, the disk space that it alone uses and "
		"that which it shares, and then the layers of each file, bottom first.\n"
		"DATA, ZERO and COPY are the pages that a layer holds, sets to zero, and takes "
		"from elsewhere in the bottom layer. USERS counts the snapshots that list it. A "
		"lazy layer is fetched from its remote as it is read.\n"
		"Each key that has signed it shows as in its PEM file. After import --image, each "
		"file has the ID of its flat bytes, its name under images/.",
	.example = "layerfs show warm",
	.options = (const struct command_option[]){ FETCH_TIMEOUT_OPTION, { 0 } },
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run_show,
};
