/*
 * Fills $LAYERFS_STORE with more than a test has time to import one command at a time.
 *
 *   fill_store stack FILE COUNT       the tag 'stack': FILE as COUNT deltas of equal size
 *   fill_store siblings PARENT COUNT  the tags 's0', 's1'...: PARENT, with the tag in page 0
 *   fill_store chain TAG COUNT        moves TAG on by COUNT deltas, of one page of noise each
 */
#include <err.h>
#include <fcntl.h>

#include "layers/write/draft.h"
#include "layers/write/writer.h"
#include "support/bytes.h"
#include "support/io.h"

static struct layerfs_error failure;

static void must(int ret)
{
	if (ret < 0)
		errx(1, "%s", failure.message);
}

/* The deltas do not overlap, so each is the same with or without the others below it. */
static struct layerfs_id write_delta(struct staging *staging, const char *bytes, size_t len,
				     struct source_run run)
{
	CLEANUP(layer_unrefp) struct layer *layer = NULL;
	struct runs_source pages;

	runs_source_init(&pages, len, &run, 1, (const uint8_t *)bytes + run.page * PAGE_BYTES);
	must(writer_write(staging, &pages.source, &(struct writer_options){ 0 }, &layer, &failure));
	return layer->id;
}

static void add_stack(struct layerfs_store *store, const char *path, size_t count)
{
	CLEANUP(closep) int fd = open(path, O_RDONLY | O_CLOEXEC);
	CLEANUP(freep) struct layerfs_id *layers = calloc(count, sizeof(*layers));
	struct manifest_entry file = { .path = MEMORY_FILE,
				       .layers = layers,
				       .layer_count = count };
	CLEANUP(manifest_freep) struct manifest *manifest = NULL;
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(freep) char *bytes = NULL;
	size_t len, pages;

	if (!layers || read_to_end(fd, GIB, &bytes, &len) < 0)
		err(1, "cannot read %s", path);
	file.length = len;
	pages = len / PAGE_BYTES / count;
	must(staging_begin(store, &staging, &failure));
	for (size_t i = 0; i < count; i++)
		layers[i] = write_delta(staging, bytes, len,
					(struct source_run){ .page = i * pages, .count = pages });
	must(manifest_build(&file, 1, &manifest, &failure));
	must(staging_put(staging, AREA_SNAPSHOTS, id_hex(&manifest->id).text, manifest->text,
			 manifest->text_len, &failure));
	must(staging_put_tag(staging, "stack", &manifest->id, &failure));
	must(staging_publish(staging, &failure));
}

static void add_siblings(struct layerfs_store *store, const char *name, size_t count)
{
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *parent = NULL;
	const struct source_run first_page = { .count = 1 };
	char page[PAGE_BYTES] = "";
	uint64_t length;

	must(layerfs_snapshot_open(store, name, &parent, &failure));
	must(layerfs_snapshot_file_size(parent, MEMORY_FILE, &length, &failure));
	for (size_t i = 0; i < count; i++) {
		CLEANUP(draft_freep) struct draft *draft = NULL;
		struct runs_source pages;

		snprintf(page, sizeof(page), "s%zu", i);
		runs_source_init(&pages, length, &first_page, 1, (const uint8_t *)page);
		must(draft_begin(store, &(struct draft_options){ .parent = parent }, &draft,
				 &failure));
		must(draft_add_source(draft, MEMORY_FILE, &pages.source, &failure));
		must(draft_commit(draft, page, NULL, &failure));
	}
}

static void extend_chain(struct layerfs_store *store, const char *tag, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *parent = NULL;
		CLEANUP(draft_freep) struct draft *draft = NULL;
		uint8_t page[PAGE_BYTES];
		struct runs_source pages;
		struct source_run run = { .count = 1 };
		uint64_t length;

		must(layerfs_snapshot_open(store, tag, &parent, &failure));
		must(layerfs_snapshot_file_size(parent, LAYERFS_MEMORY_FILE, &length, &failure));
		memcpy(page, layerfs_snapshot_id(parent), SHA256_BYTES);
		for (size_t at = SHA256_BYTES; at < PAGE_BYTES; at += SHA256_BYTES)
			sha256(page + at - SHA256_BYTES, SHA256_BYTES, page + at);
		run.page = load_le(page, 8) % (length / PAGE_BYTES);
		runs_source_init(&pages, length, &run, 1, page);
		must(draft_begin(store, &(struct draft_options){ .parent = parent }, &draft,
				 &failure));
		must(draft_add_source(draft, LAYERFS_MEMORY_FILE, &pages.source, &failure));
		must(draft_commit(draft, tag, NULL, &failure));
	}
}

int main(int argc, char **argv)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *store = NULL;
	size_t count = argc == 4 ? strtoul(argv[3], NULL, 10) : 0;

	if (count == 0)
		errx(2, "usage: fill_store stack FILE COUNT | siblings PARENT COUNT | chain TAG "
			"COUNT");
	must(layerfs_store_open(NULL, &store, &failure));
	if (strcmp(argv[1], "chain") == 0)
		extend_chain(store, argv[2], count);
	else
		(strcmp(argv[1], "stack") == 0 ? add_stack : add_siblings)(store, argv[2], count);
	return 0;
}
