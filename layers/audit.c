#include "layers/audit.h"

#include <layerfs/clone.h>

#include <layerfs/inspect.h>

#include "layers/lazy/copy/partial.h"
#include "layers/read/checksum.h"
#include "layers/read/encoding.h"
#include "layers/records/image_record.h"
#include "layers/records/provenance.h"
#include "layers/records/signature.h"
#include "layers/store/envelope.h"
#include "layers/store/lease.h"
#include "layers/store/tag.h"
#include "layers/write/source_stack.h"
#include "support/options.h"

/* Stacks stay open for a while, so that the layers they share are opened once. */
#define OPEN_STACKS 16

static int check_tables(struct encoding *encoding, struct layerfs_error *err)
{
	const struct layer_header *header = &encoding->header;
	const struct section tables = layer_tables(header);
	CLEANUP(XXH3_freeStatep) XXH3_state_t *checksum = XXH3_createState();
	uint8_t buf[64 * KIB];

	if (!checksum)
		return error_no_memory(err);
	XXH3_64bits_reset(checksum);
	for (uint64_t done = 0; done < tables.size; done += sizeof(buf)) {
		size_t len = MIN(sizeof(buf), tables.size - done);
		int ret = encoding_read(encoding, buf, len, tables.offset + done, BLOB_WAIT, err);

		if (ret < 0)
			return ret;
		XXH3_64bits_update(checksum, buf, len);
	}
	if (XXH3_64bits_digest(checksum) != header->tables_checksum)
		return error_set(err, -EBADMSG, "its tables are damaged");
	return 0;
}

/* Reading every page reads all of the index and every frame. */
static int check_layer(struct layer *layer, struct progress *progress, struct layerfs_error *err)
{
	const struct stack_source_options strict = { .demand_checksums = true };
	CLEANUP(encoding_unrefp) struct encoding *encoding = layer_encoding(layer);
	CLEANUP(stack_freep) struct stack *packed = NULL;
	CLEANUP(source_freep) struct page_source *pages = NULL;
	int ret = check_tables(encoding, err);

	if (ret < 0)
		return error_context(err, ret, "layer %s", id_hex(&layer->id).text);
	ret = stack_of_layer(layer, LAYER_PACKED, &packed, err);
	if (ret == 0)
		ret = stack_source_new(packed, packed->length, &strict, &pages, err);
	if (ret < 0)
		return ret;
	progress_expect(progress, packed->length);
	return source_drain(pages, progress, NULL, NULL, err);
}

int audit_blob(struct blob *blob, const struct layerfs_id *id, struct progress *progress,
	       struct layerfs_error *err)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	int ret = layer_open_blob(blob, id, &layer, err);

	return ret < 0 ? ret : check_layer(layer, progress, err);
}

struct finding {
	const char *object;
	char *name, *message;
	id_list hurt;
};

struct audit {
	struct layerfs_store *store;
	struct layerfs_verify_report *report;
	ARRAY(struct finding) findings;
	id_list snapshots, layers;
	id_list bad_layers; /* in the order of their findings, which come first */
	struct stack *stacks[OPEN_STACKS];
	size_t stacks_opened;
};

static void audit_destroy(struct audit *audit)
{
	for (size_t i = 0; i < OPEN_STACKS; i++)
		stack_free(audit->stacks[i]);
	free(audit->snapshots.items);
	free(audit->layers.items);
	free(audit->bad_layers.items);
	for (size_t i = 0; i < audit->findings.count; i++) {
		free(audit->findings.items[i].name);
		free(audit->findings.items[i].message);
		free(audit->findings.items[i].hurt.items);
	}
	free(audit->findings.items);
	if (audit->store && !audit->store->is_view)
		layerfs_store_close(audit->store);
}

/* Turns damage into a finding, and passes any other result on. @hurt may be NULL. */
static int note(struct audit *audit, int ret, const char *object, const char *name,
		const struct layerfs_id *hurt, struct layerfs_error *err)
{
	struct finding *finding;

	if (!is_damage(ret))
		return ret;
	if (array_push(&audit->findings, (struct finding){ .object = object }) < 0)
		return error_no_memory(err);
	finding = &audit->findings.items[audit->findings.count - 1];
	finding->name = strdup(name);
	finding->message = strdup(err->message);
	if (!finding->name || !finding->message || (hurt && array_push(&finding->hurt, *hurt) < 0))
		return error_no_memory(err);
	return 0;
}

/* Its damage is noted later, with that of the other snapshots. */
static int list_layers_of(struct audit *audit, const struct layerfs_id *id, size_t *sorted,
			  struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	int ret = manifest_load_plain(audit->store, id, &manifest, err);

	if (ret < 0)
		return is_damage(ret) || ret == -ENOENT ? 0 : ret;
	if (id_list_merge(&audit->layers, sorted, manifest->layers, manifest->layer_count) < 0)
		return error_no_memory(err);
	return 0;
}

static int audit_layer(struct audit *audit, const struct layerfs_id *id, struct layerfs_error *err)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	bool remote = partial_is_all_there_is(audit->store, id);
	int ret = layer_open(audit->store, id, &layer, BLOB_WAIT, err);

	if (remote && ret == -EREMOTE)
		ret = 0;
	if (ret == 0 && !remote)
		ret = check_layer(layer, audit->store->progress, err);
	audit->report->layers++;
	audit->report->remote_layers += remote;
	audit->report->pages += ret == 0 && !remote ? layer->index.data_pages : 0;
	if (is_damage(ret) && array_push(&audit->bad_layers, *id) < 0)
		return error_no_memory(err);
	return note(audit, ret, "layer", id_hex(id).text, NULL, err);
}

/* Returns how many bad layers the snapshot lists. */
static int note_hurt(struct audit *audit, const struct manifest *manifest,
		     struct layerfs_error *err)
{
	int count = 0;

	for (size_t i = 0; i < manifest->layer_count; i++) {
		const struct layerfs_id *bad =
			id_list_find(&audit->bad_layers, &manifest->layers[i]);
		id_list *hurt;

		if (!bad)
			continue;
		hurt = &audit->findings.items[bad - audit->bad_layers.items].hurt;
		if (!id_list_find(hurt, &manifest->id) && array_push(hurt, manifest->id) < 0)
			return error_no_memory(err);
		count++;
	}
	return count;
}

static int check_stacks(struct audit *audit, const struct manifest *manifest,
			struct layerfs_error *err)
{
	for (size_t i = 0; i < manifest->entry_count; i++) {
		struct stack *stack, **slot = &audit->stacks[audit->stacks_opened++ % OPEN_STACKS];
		int ret = stack_open(audit->store, &manifest->entries[i], &stack, BLOB_WAIT, err);

		if (ret == -EREMOTE)
			continue;
		if (ret < 0)
			return error_context(err, ret, "snapshot %s", id_hex(&manifest->id).text);
		stack_free(*slot);
		*slot = stack;
	}
	return progress_advance(audit->store->progress, 0, err);
}

/* Without @is_readable files, the trees can only be checked against their own IDs. */
static int audit_images(struct audit *audit, const struct manifest *manifest, bool is_readable,
			struct layerfs_error *err)
{
	CLEANUP(image_record_destroy) struct image_record record = { 0 };
	int ret = image_record_load(&record, audit->store, manifest, err);

	for (size_t i = 0; ret == 0 && is_readable && i < record.trees.count; i++)
		ret = image_tree_check(&record.trees.items[i], audit->store, manifest, err);
	if (ret == -ENOENT || ret == -EREMOTE)
		return 0;
	return note(audit, ret, "image", id_hex(&manifest->id).text, &manifest->id, err);
}

static int audit_signatures(struct audit *audit, const struct layerfs_id *id,
			    struct layerfs_error *err)
{
	CLEANUP(array_freep) signer_list signers = { 0 };
	int ret = signers_load(&signers, audit->store, id, err);

	if (ret > 0)
		ret = error_set(
			err, -EBADMSG,
			"snapshot %s: a stored signature does not hold; sign or pull it again",
			id_hex(id).text);
	return note(audit, ret, "signature", id_hex(id).text, id, err);
}

/* Of the snapshot @id, or of its @tag. */
static int audit_provenance(struct audit *audit, const struct layerfs_id *id, const char *tag,
			    struct layerfs_error *err)
{
	CLEANUP(provenance_free) struct provenance record = { 0 };
	int ret = provenance_load(audit->store, id, tag, &record, err);

	return ret == -ENOENT ? 0 : note(audit, ret, "provenance", tag ?: id_hex(id).text, id, err);
}

/* One that was not asked about is read only to see whether a bad layer hurts it. */
static int audit_snapshot(struct audit *audit, const struct layerfs_id *id,
			  struct layerfs_error *err)
{
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	bool asked = id_list_find(&audit->snapshots, id), is_readable;
	int ret = manifest_load(audit->store, id, &manifest, err);

	if (ret == 0)
		ret = note_hurt(audit, manifest, err);
	if (!asked)
		return ret == -ENOMEM ? ret : 0;
	audit->report->snapshots++;
	if (ret == 0)
		ret = check_stacks(audit, manifest, err);
	is_readable = ret == 0;
	ret = note(audit, ret == -ENOENT ? -EBADMSG : MIN(ret, 0), "snapshot", id_hex(id).text, id,
		   err);
	if (ret == 0 && manifest)
		ret = audit_images(audit, manifest, is_readable, err);
	if (ret == 0)
		ret = audit_provenance(audit, id, NULL, err);
	return ret < 0 ? ret : audit_signatures(audit, id, err);
}

static int audit_snapshots(struct audit *audit, struct layerfs_error *err)
{
	CLEANUP(array_freep) id_list ids = { 0 };
	int ret = 0;

	for (size_t i = 0; i < audit->snapshots.count; i++)
		if (array_push(&ids, audit->snapshots.items[i]) < 0)
			return error_no_memory(err);
	if (audit->bad_layers.count > 0)
		ret = store_list(audit->store, AREA_SNAPSHOTS, &ids, err);
	for (size_t i = 0; ret == 0 && i < ids.count; i++)
		ret = audit_snapshot(audit, &ids.items[i], err);
	return ret;
}

static int audit_tag(void *context, const char *tag, struct layerfs_error *err)
{
	struct audit *audit = context;
	struct layerfs_id id;
	int ret = tag_read(audit->store, tag, &id, err);

	if (ret == 0 && !store_has(audit->store, AREA_SNAPSHOTS, &id))
		ret = error_set(err, -EBADMSG,
				"tag '%s': the manifest of its snapshot %s is missing", tag,
				id_hex(&id).text);
	if (ret == 0)
		return audit_provenance(audit, &id, tag, err);
	return ret == -ENOENT ? 0 : note(audit, ret, "tag", tag, NULL, err);
}

static int audit_clone(void *audit, const struct layerfs_clone_info *clone,
		       struct layerfs_error *err)
{
	if (!clone->damage)
		return 0;
	return note(audit, error_set(err, -EBADMSG, "%s", clone->damage), "clone", clone->name,
		    NULL, err);
}

/* Without snapshots to check, it checks the whole store. */
static int audit_store(struct audit *audit, struct layerfs_error *err)
{
	CLEANUP(lease_end_turnp) int turn = lease_exclude_gc(audit->store, err);
	const bool all = audit->snapshots.count == 0;
	int ret = MIN(turn, 0);
	size_t sorted = 0;

	if (ret == 0 && all)
		ret = store_list(audit->store, AREA_SNAPSHOTS, &audit->snapshots, err)
			      ?: store_list(audit->store, AREA_LAYERS, &audit->layers, err);
	for (size_t i = 0; ret == 0 && i < audit->snapshots.count; i++)
		ret = list_layers_of(audit, &audit->snapshots.items[i], &sorted, err);
	id_list_sort(&audit->layers);
	for (size_t i = 0; ret == 0 && i < audit->layers.count; i++)
		ret = audit_layer(audit, &audit->layers.items[i], err);
	if (ret == 0)
		ret = audit_snapshots(audit, err);
	if (ret == 0 && all)
		ret = layerfs_clone_list(audit->store, audit_clone, audit, err);
	return ret == 0 && all ? store_each(audit->store, AREA_TAGS, audit_tag, audit, err) : ret;
}

int layerfs_verify(struct layerfs_store *store, const struct layerfs_verify_options *options,
		   struct layerfs_verify_report *report, struct layerfs_error *err)
{
	struct layerfs_verify_report unwanted;
	CLEANUP(audit_destroy) struct audit audit = { .report = report ?: &unwanted };
	struct layerfs_error own;
	int ret = OPTIONS_CHECK(options, 0, err);

	*audit.report = (struct layerfs_verify_report){ 0 };
	/* Layers that are open already would be taken from memory, or mended from a remote. */
	if (store->is_view)
		audit.store = store;
	else if (ret == 0)
		ret = store_reopen(store, &audit.store, err);
	if (ret == 0)
		ret = names_resolve(store, options->snapshots, &audit.snapshots, err);
	if (ret == 0 && !store->is_absent)
		ret = audit_store(&audit, err ?: &own);
	if (ret < 0 || audit.findings.count == 0)
		return ret;

	for (size_t i = 0; options->on_damage && i < audit.findings.count; i++) {
		const struct finding *found = &audit.findings.items[i];

		options->on_damage(options->context,
				   &(struct layerfs_damage){ found->object, found->name,
							     found->message, found->hurt.items,
							     .hurt_count = found->hurt.count });
	}
	audit.report->damaged = audit.findings.count;
	return error_set(err, -EBADMSG, "%zu damaged object%s in %s; to repair, %s",
			 audit.findings.count, audit.findings.count > 1 ? "s" : "", store->path,
			 store->is_view ? "push it again, with --force"
					: "import or pull the good bytes again");
}
