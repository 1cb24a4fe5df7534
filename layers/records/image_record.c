#include "layers/records/image_record.h"

#include "layers/records/image.h"
#include "support/bytes.h"
#include "support/io.h"

/* The magic, the format and the count of files; then each file's ID; then each file's leaves. */
#define MAGIC "lfsimage"
#define RECORD_FORMAT 1
#define HEADER_BYTES ((size_t)16)

static size_t count_files(const struct manifest *manifest)
{
	size_t count = 0;

	for (size_t i = 0; i < manifest->entry_count; i++)
		count += !manifest->entries[i].is_directory;
	return count;
}

static uint64_t record_size(const struct manifest *manifest)
{
	uint64_t size = HEADER_BYTES;

	for (size_t i = 0; i < manifest->entry_count; i++)
		if (!manifest->entries[i].is_directory)
			size += (1 + terrapin_leaf_count(manifest->entries[i].length)) *
				SHA256_BYTES;
	return size;
}

static void encode_header(uint8_t bytes[HEADER_BYTES], size_t files)
{
	memcpy(bytes, MAGIC, sizeof(MAGIC));
	store_le(bytes + 8, 4, RECORD_FORMAT);
	store_le(bytes + 12, 4, files);
}

static int damaged(const struct manifest *manifest, const char *how, struct layerfs_error *err)
{
	return error_set(err, -EBADMSG,
			 "snapshot %s: its image tree %s; import it again with --image",
			 id_hex(&manifest->id).text, how);
}

int image_record_parse(struct image_record *record, const void *bytes, size_t len,
		       const struct manifest *manifest, struct layerfs_error *err)
{
	size_t files = count_files(manifest);
	const struct terrapin_leaf *leaves;
	const struct layerfs_id *ids;
	uint8_t header[HEADER_BYTES];

	encode_header(header, files);
	if (len != record_size(manifest) || memcmp(bytes, header, HEADER_BYTES) != 0)
		return damaged(manifest, "does not fit its files", err);
	ids = (const void *)((const uint8_t *)bytes + HEADER_BYTES);
	leaves = (const void *)(ids + files);
	for (size_t i = 0; i < manifest->entry_count; i++) {
		const struct manifest_entry *file = &manifest->entries[i];

		if (file->is_directory)
			continue;
		if (!terrapin_leaves_match(leaves, file->length, ids))
			return damaged(manifest, "does not match the image's ID", err);
		if (array_push(&record->trees, (struct image_tree){ *ids++, file, leaves }) < 0)
			return error_no_memory(err);
		leaves += terrapin_leaf_count(file->length);
	}
	return 0;
}

int image_record_load(struct image_record *record, const struct layerfs_store *store,
		      const struct manifest *manifest, struct layerfs_error *err)
{
	size_t len, limit = MIN(record_size(manifest), MAX_IMAGE_RECORD_BYTES);
	int ret = store_read(store, AREA_IMAGES, id_hex(&manifest->id).text, limit, &record->bytes,
			     &len, err);

	if (ret == -EFBIG)
		return damaged(manifest, "does not fit its files", err);
	return ret < 0 ? ret : image_record_parse(record, record->bytes, len, manifest, err);
}

int image_tree_check(const struct image_tree *tree, struct layerfs_store *store,
		     const struct manifest *manifest, struct layerfs_error *err)
{
	size_t bytes = terrapin_leaf_count(tree->file->length) * sizeof(*tree->leaves);
	CLEANUP(freep) struct terrapin_leaf *leaves = malloc(bytes);
	CLEANUP(stack_freep) struct stack *stack = NULL;
	int ret = leaves ? stack_open(store, tree->file, &stack, BLOB_WAIT, err)
			 : error_no_memory(err);

	if (ret == 0)
		ret = image_leaves_of(stack, store->progress, leaves, err);
	if (ret == 0 && memcmp(leaves, tree->leaves, bytes) != 0)
		return damaged(manifest, "is that of other bytes", err);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret;
}

void image_record_destroy(struct image_record *record)
{
	free(record->bytes);
	free(record->trees.items);
	*record = (struct image_record){ 0 };
}

int image_draft_add(image_draft *draft, const char *path, const struct stack *stack,
		    struct progress *progress, struct layerfs_error *err)
{
	struct file_leaves *file;

	if (array_push(draft, (struct file_leaves){ .path = path }) < 0)
		return error_no_memory(err);
	file = &draft->items[draft->count - 1];
	file->leaves = calloc(terrapin_leaf_count(stack->length), sizeof(*file->leaves));
	return file->leaves ? image_leaves_of(stack, progress, file->leaves, err)
			    : error_no_memory(err);
}

void image_draft_free(image_draft *draft)
{
	for (size_t i = 0; i < draft->count; i++)
		free(draft->items[i].leaves);
	free(draft->items);
}

static int compare_files(const void *a, const void *b)
{
	return manifest_compare_paths(((const struct file_leaves *)a)->path,
				      ((const struct file_leaves *)b)->path);
}

static void fill_record(image_draft *draft, const struct manifest *manifest, uint8_t *bytes)
{
	struct layerfs_id *ids = (void *)(bytes + HEADER_BYTES);
	uint8_t *leaves = (void *)(ids + draft->count);

	encode_header(bytes, draft->count);
	if (draft->count > 0)
		qsort(draft->items, draft->count, sizeof(*draft->items), compare_files);
	for (size_t i = 0; i < draft->count; i++) {
		const struct file_leaves *file = &draft->items[i];
		uint64_t length = manifest_find(manifest, file->path)->length;

		terrapin_id_of_leaves(file->leaves, length, &ids[i]);
		leaves = mempcpy(leaves, file->leaves, terrapin_leaf_count(length) * SHA256_BYTES);
	}
}

int image_draft_stage(image_draft *draft, const struct manifest *manifest, struct staging *staging,
		      struct layerfs_error *err)
{
	uint64_t size = record_size(manifest);
	uint8_t *bytes;
	int ret;

	if (size > MAX_IMAGE_RECORD_BYTES)
		return error_set(err, -EFBIG,
				 "the image trees would be larger than the limit of %s",
				 size_text(MAX_IMAGE_RECORD_BYTES).text);
	bytes = malloc(size);
	if (!bytes)
		return error_no_memory(err);
	fill_record(draft, manifest, bytes);
	ret = staging_put(staging, AREA_IMAGES, id_hex(&manifest->id).text, bytes, size, err);
	free(bytes);
	return ret;
}

struct claim_search {
	const struct layerfs_store *store;
	const struct layerfs_id *image;
	image_claim_list *claims;
};

/* A record that cannot be read claims nothing. */
static int add_claims(void *context, const char *name, struct layerfs_error *err)
{
	struct claim_search *search = context;
	CLEANUP(closep) int fd = store_open_object(search->store, AREA_IMAGES, name, NULL, NULL);
	uint8_t header[HEADER_BYTES];
	struct image_claim claim;

	if (fd < 0 || !id_from_hex(&claim.snapshot, name) ||
	    read_full(fd, header, sizeof(header)) != sizeof(header))
		return 0;
	for (uint64_t left = MIN(load_le(header + 12, 4), MAX_SNAPSHOT_ENTRIES); left > 0; left--) {
		if (read_full(fd, &claim.image, sizeof(claim.image)) != sizeof(claim.image))
			break;
		if ((!search->image || id_equal(search->image, &claim.image)) &&
		    array_push(search->claims, claim) < 0)
			return error_no_memory(err);
	}
	return 0;
}

static int compare_claims(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct image_claim));
}

int image_claims_list(const struct layerfs_store *store, const struct layerfs_id *image,
		      image_claim_list *claims, struct layerfs_error *err)
{
	struct claim_search search = { store, image, claims };
	int ret = store_each(store, AREA_IMAGES, add_claims, &search, err);

	if (claims->count > 0)
		qsort(claims->items, claims->count, sizeof(*claims->items), compare_claims);
	return ret;
}
