#include "cli/listing.h"

#define SHORT_ID_DIGITS 12

int shown_id_width(void)
{
	static int width;

	if (!width)
		width = isatty(STDOUT_FILENO) ? SHORT_ID_DIGITS : 2 * sizeof(struct layerfs_id);
	return width;
}

struct id_text shown_id(const struct layerfs_id *id)
{
	struct id_text digits = id_digits(id);

	digits.text[shown_id_width()] = '\0';
	return digits;
}

void print_tags(const struct layerfs_snapshot_info *snapshot)
{
	if (!snapshot || snapshot->tag_count == 0)
		fputs(UNTAGGED, stdout);
	for (size_t i = 0; snapshot && i < snapshot->tag_count; i++)
		printf("%s%s", i ? ", " : "", snapshot->tags[i]);
}

json_t *json_tags(const struct layerfs_snapshot_info *snapshot)
{
	return snapshot ? json_texts(snapshot->tags, snapshot->tag_count) : json_array();
}

json_t *json_snapshot(const struct layerfs_snapshot_info *snapshot)
{
	return json_pack("{so so sI sI sI sI}", "id", json_id(&snapshot->id), "tags",
			 json_tags(snapshot), "size", snapshot->size, "layer_count",
			 snapshot->layer_count, "own_bytes", snapshot->own_bytes, "shared_bytes",
			 snapshot->shared_bytes);
}

const struct layerfs_file_info *main_file(const struct layerfs_snapshot_info *snapshot)
{
	static const struct layerfs_file_info none;
	const struct layerfs_file_info *longest = snapshot->file_count ? snapshot->files : &none;

	for (size_t i = 0; i < snapshot->file_count; i++) {
		if (strcmp(snapshot->files[i].name, LAYERFS_MEMORY_FILE) == 0)
			return &snapshot->files[i];
		if (snapshot->files[i].size > longest->size)
			longest = &snapshot->files[i];
	}
	return longest;
}
