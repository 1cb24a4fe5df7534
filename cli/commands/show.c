#include <inttypes.h>

#include "cli/listing.h"
#include "cli/remote.h"
#include "cli/store.h"

static json_t *json_layer(const struct layerfs_layer_info *layer)
{
	json_t *json = json_pack("{so sI sI sb sb}", "id", json_id(&layer->id), "stored_bytes",
				 layer->stored_bytes, "snapshots", layer->snapshots, "whole",
				 layer->whole, "damaged", layer->damaged);

	if (!layer->damaged)
		json_object_update_new(
			json, json_pack("{sI sI sI ss}", "data_pages", layer->data_pages,
					"zero_pages", layer->zero_pages, "copy_pages",
					layer->copy_pages, "compression", layer->compression));
	return json;
}

static json_t *json_file(const struct layerfs_listing *listing,
			 const struct layerfs_file_info *file)
{
	json_t *set = json_null(), *layers = json_array();

	if (file->working_set_bytes)
		set = json_pack("{sI sI sb sb}", "pages", file->working_set_pages, "stored_bytes",
				file->working_set_bytes, "inherited", file->working_set_inherited,
				"learnt", file->working_set_learnt);
	for (size_t i = 0; i < file->layer_count; i++)
		json_append(&layers, json_layer(layerfs_listing_layer(listing, &file->layers[i])));
	return json_pack("{so sI so so so}", "name", json_text(file->name), "size", file->size,
			 "image", json_id(file->image), "working_set", set, "layers", layers);
}

static json_t *json_report(const struct layerfs_listing *listing,
			   const struct layerfs_snapshot_info *snapshot)
{
	json_t *json = json_snapshot(listing, snapshot), *files = json_array();

	for (size_t i = 0; i < snapshot->file_count; i++)
		json_append(&files, json_file(listing, &snapshot->files[i]));
	json_put(&json, "signed_by", json_texts(snapshot->signers, snapshot->signer_count));
	json_put(&json, "files", files);
	return json;
}

static void print_layer(const struct layerfs_layer_info *layer)
{
	printf("  %s  ", shown_id(&layer->id).text);
	if (layer->damaged)
		puts("damaged");
	else
		printf("%8s  %8s  %8s  %8s  %-7s  %5" PRIu64 "%s\n",
		       size_text(layer->data_pages * PAGE_BYTES).text,
		       size_text(layer->zero_pages * PAGE_BYTES).text,
		       size_text(layer->copy_pages * PAGE_BYTES).text,
		       size_text(layer->stored_bytes).text, layer->compression, layer->snapshots,
		       layer->whole ? "" : "  lazy");
}

static void print_file(const struct layerfs_listing *listing, const struct layerfs_file_info *file)
{
	printf("\n%s: %s (%" PRIu64 " bytes)\n", printable(file->name).text,
	       size_text(file->size).text, file->size);
	if (file->image)
		printf("  image: %s\n",
		       (isatty(STDOUT_FILENO) ? id_digits : id_text)(file->image).text);
	if (file->working_set_bytes)
		printf("  working set: %s (%s), %s on disk%s%s\n",
		       counted(file->working_set_pages, "page").text,
		       size_text(file->working_set_pages * PAGE_BYTES).text,
		       size_text(file->working_set_bytes).text,
		       file->working_set_learnt ? ", learnt" : "",
		       file->working_set_inherited ? ", inherited" : "");
	if (file->layer_count > 0)
		printf("  %-*s  %8s  %8s  %8s  %8s  %-7s  %5s\n", shown_id_width(), "LAYER", "DATA",
		       "ZERO", "COPY", "STORED", "AS", "USERS");
	for (size_t i = 0; i < file->layer_count; i++)
		print_layer(layerfs_listing_layer(listing, &file->layers[i]));
}

static void print_text(const struct layerfs_listing *listing,
		       const struct layerfs_snapshot_info *snapshot)
{
	printf("%s\ntags:    ", id_text(&snapshot->id).text);
	print_tags(snapshot);
	print_labels("\nlabels:  ", snapshot->labels, snapshot->label_count);
	if (snapshot->created_us)
		printf("\ncreated: %s", time_text(snapshot->created_us).text);
	if (snapshot->parent)
		printf("\nparent:  %s",
		       (isatty(STDOUT_FILENO) ? shown_id : id_text)(snapshot->parent).text);
	printf("\nsize:    %s\n", size_text(snapshot->size).text);
	printf("on disk: %s alone, %s shared with other snapshots\n",
	       size_text(snapshot->own_bytes).text, size_text(snapshot->shared_bytes).text);
	for (size_t i = 0; i < snapshot->signer_count; i++)
		printf("signed:  %s\n", snapshot->signers[i]);
	for (size_t i = 0; i < snapshot->file_count; i++)
		print_file(listing, &snapshot->files[i]);
}

static int open_operand(const struct invocation *call, struct opened *opened,
			struct layerfs_error *err)
{
	char id[LAYERFS_ID_TEXT_SIZE];

	if (!is_remote(call->operands[0]))
		return open_snapshot(call, call->operands[0], opened, err);
	return open_remote(call, 0, &opened->store, id, err)
		       ?: layerfs_snapshot_open(opened->store, id, &opened->snapshot, err);
}

static int run_show(const struct invocation *call, struct layerfs_error *err)
{
	CLEANUP(opened_close) struct opened opened = { 0 };
	CLEANUP(layerfs_listing_freep) struct layerfs_listing *listing = NULL;
	const struct layerfs_snapshot_info *snapshot;
	const struct layerfs_tag_info *tag;
	struct layerfs_snapshot_info shown;
	int ret = open_operand(call, &opened, err);

	interruptible_end();
	if (ret == 0)
		ret = layerfs_list(opened.store, NULL, &listing, err);
	if (ret != 0)
		return ret;
	/* What could be read is worth showing. */
	ret = layerfs_listing_describe(listing, opened.snapshot, err);
	snapshot = layerfs_listing_snapshot(listing, layerfs_snapshot_id(opened.snapshot));
	if (!snapshot || snapshot->damaged)
		return ret;
	shown = *snapshot;
	/* Under a tag's name it has that tag's labels, and not those of the others. */
	tag = layerfs_listing_tag(listing, call->operands[0]);
	if (tag && tag->snapshot == snapshot) {
		shown.labels = tag->labels;
		shown.label_count = tag->label_count;
	}
	if (call->json)
		print_json(json_report(listing, &shown));
	else
		print_text(listing, &shown);
	return ret;
}

const struct command show_command = {
	.name = "show",
	.group = GROUP_INSPECT,
	.summary = "describe a snapshot, its files and their layers",
	.usage = "SNAPSHOT\nREMOTE:TAG",
	.description =
		"Prints the ID, tags, labels, time and parent of SNAPSHOT, the disk space that it "
		"alone uses and "
		"that which it shares, and then the layers of each file, bottom first.\n"
		"DATA, ZERO and COPY are the pages that a layer holds, sets to zero, and takes "
		"from elsewhere in the bottom layer. USERS counts the snapshots that list it. A "
		"lazy layer is fetched from its remote as it is read.\n"
		"Each key that has signed it shows as in its PEM file. After import --image, each "
		"file has the ID of its flat bytes, its name under "
		"images/.\n" REMOTE_OPERAND_DESCRIPTION,
	.example = "layerfs show warm",
	.options = (const struct command_option[]){ REMOTE_OPTIONS, { 0 } },
	.min_operands = 1,
	.max_operands = 1,
	.completes = { COMPLETE_TAG },
	.run = run_show,
};
