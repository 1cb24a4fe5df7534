/* The same bytes, stored another way: flatten and compress. */
#include "layers/write/draft.h"
#include "layers/write/source_stack.h"
#include "layers/write/writer.h"
#include "support/options.h"

static int flatten_file(struct draft *draft, struct layerfs_store *store,
			const struct manifest_entry *file, struct layerfs_error *err)
{
	CLEANUP(stack_freep) struct stack *stack = NULL;
	CLEANUP(source_freep) struct page_source *source = NULL;
	struct stack_source_options options = { 0 };
	int ret = stack_open(store, file, &stack, BLOB_WAIT, err);

	if (ret == 0)
		ret = draft_parent_stack(draft, file->path, file->length, &options.base, err);
	if (ret == 0)
		ret = stack_source_new(stack, file->length, &options, &source, err);
	return ret < 0 ? ret : draft_add_source(draft, file->path, source, err);
}

int layerfs_flatten(struct layerfs_snapshot *snapshot, const char *tag,
		    const struct layerfs_flatten_options *given, struct layerfs_id *id,
		    struct layerfs_error *err)
{
	const struct manifest *manifest = snapshot_manifest(snapshot);
	struct layerfs_store *store = snapshot_store(snapshot);
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *base = NULL;
	CLEANUP(draft_freep) struct draft *draft = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *flat = NULL;
	int ret = OPTIONS_CHECK(given, 0, err);
	struct draft_options options = {
		.original = snapshot,
		.tagging = given->tagging,
		.compression = given->compression,
		.images = store_has(store, AREA_IMAGES, &manifest->id),
	};

	if (ret == 0)
		ret = tagging_check(store, tag, given->tagging, err);
	if (ret == 0 && given->onto)
		ret = layerfs_snapshot_open(store, given->onto, &base, err);
	options.parent = base;
	if (ret == 0)
		ret = draft_begin(store, &options, &draft, err);
	for (size_t i = 0; ret == 0 && i < manifest->entry_count; i++) {
		const struct manifest_entry *entry = &manifest->entries[i];

		ret = entry->is_directory ? draft_add_directory(draft, entry->path, err)
					  : flatten_file(draft, store, entry, err);
	}
	if (ret == 0)
		ret = draft_commit(draft, tag, &flat, err);
	if (ret == 0 && id)
		*id = *layerfs_snapshot_id(flat);
	return ret;
}

static int compress_layer(struct layerfs_store *store, struct staging *staging,
			  const struct layerfs_id *id, struct layerfs_compression compression,
			  struct layerfs_compress_report *report, struct layerfs_error *err)
{
	const struct writer_options options = { .compression = compression,
						.progress = store->progress };
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	CLEANUP(stack_freep) struct stack *packed = NULL;
	CLEANUP(source_freep) struct page_source *pages = NULL;
	uint64_t stored_bytes = 0;
	int ret = layer_open(store, id, &layer, BLOB_WAIT, err);

	if (ret == 0)
		ret = stack_of_layer(layer, LAYER_PACKED, &packed, err);
	if (ret == 0)
		ret = stack_source_new(packed, packed->length, NULL, &pages, err);
	if (ret == 0)
		ret = writer_recode(staging, layer, pages, &options, &stored_bytes, err);
	if (ret < 0)
		return ret;
	report->layers++;
	report->bytes_before += layer_stored_header(layer).file_size;
	report->bytes_after += stored_bytes;
	return 0;
}

int layerfs_compress(struct layerfs_snapshot *snapshot, struct layerfs_compression compression,
		     struct layerfs_compress_report *report, struct layerfs_error *err)
{
	struct layerfs_store *store = snapshot_store(snapshot);
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(array_freep) id_list layers = { 0 };
	int ret = compression_check(compression, err);

	*report = (struct layerfs_compress_report){ 0 };
	if (ret == 0)
		ret = manifest_layers(snapshot_manifest(snapshot), &layers, err);
	if (ret == 0)
		ret = staging_begin(store, &staging, err);
	for (size_t i = 0; ret == 0 && i < layers.count; i++)
		ret = compress_layer(store, staging, &layers.items[i], compression, report, err);
	return ret < 0 ? ret : staging_publish(staging, err);
}
