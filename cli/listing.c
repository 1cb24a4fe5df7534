#include "cli/listing.h"

#include "cli/output.h"

#define SHORT_ID_DIGITS 12

int shown_id_width(void)
{
	static int width;

	if (!width)
		width = isatty(STDOUT_FILENO) ? SHORT_ID_DIGITS : (int)ID_HEX_DIGITS;
	return width;
}

struct id_hex shown_id(const struct layerfs_id *id)
{
	struct id_hex hex = id_hex(id);

	hex.text[shown_id_width()] = '\0';
	return hex;
}

void print_tags(const struct catalog_snapshot *snapshot)
{
	if (!snapshot || snapshot->tag_count == 0)
		fputs(UNTAGGED, stdout);
	for (size_t i = 0; snapshot && i < snapshot->tag_count; i++)
		printf("%s%s", i ? ", " : "", snapshot->tags[i]->name);
}

json_t *json_tags(const struct catalog_snapshot *snapshot)
{
	json_t *tags = json_array();

	for (size_t i = 0; snapshot && i < snapshot->tag_count; i++)
		json_append(&tags, json_text(snapshot->tags[i]->name));
	return tags;
}

json_t *json_snapshot(const struct catalog_snapshot *snapshot)
{
	return json_pack("{so so sI sI sI sI}", "id", json_id(&snapshot->id), "tags",
			 json_tags(snapshot), "size", snapshot->length, "layer_count",
			 (json_int_t)(snapshot->manifest ? snapshot->manifest->layer_count : 0),
			 "own_bytes", snapshot->own_bytes, "shared_bytes", snapshot->shared_bytes);
}

const struct manifest_entry *main_file(const struct manifest *manifest)
{
	const struct manifest_entry *longest = NULL;

	for (size_t i = 0; manifest && i < manifest->entry_count; i++) {
		const struct manifest_entry *entry = &manifest->entries[i];

		if (entry->is_directory)
			continue;
		if (strcmp(entry->path, MEMORY_FILE) == 0)
			return entry;
		if (!longest || entry->length > longest->length)
			longest = entry;
	}
	return longest;
}
