#include "cli/listing.h"

#include <time.h>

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

struct phrase time_text(uint64_t us)
{
	const time_t seconds = (time_t)(us / 1000000);
	struct phrase out = { "-" };
	struct tm utc;

	if (us && gmtime_r(&seconds, &utc))
		strftime(out.text, sizeof(out.text), "%FT%TZ", &utc);
	return out;
}

static json_t *json_time(uint64_t us)
{
	return us ? json_sprintf("%.19s.%06uZ", time_text(us).text, (unsigned)(us % 1000000))
		  : json_null();
}

void print_labels(const char *before, const char *const *labels, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const struct printable label = printable(labels[i]);

		fputs(i ? " " : before, stdout);
		/* A blank would let one label pass for two. */
		for (const char *next = label.text; *next; next++)
			printf(*next == ' ' ? "\\x%02x" : "%c", *next);
	}
}

/* As they were given, if they are UTF-8. */
json_t *json_labels(const char *const *labels, size_t count)
{
	json_t *object = json_object();

	for (size_t i = 0; i < count; i++) {
		json_auto_t *label = json_string(labels[i]) ?: json_text(labels[i]);
		const char *text = json_string_value(label) ?: "";
		const size_t key_len = strcspn(text, "=");

		if (!text[key_len] || json_object_setn_new(object, text, key_len,
							   json_string(text + key_len + 1)) < 0)
			json_decref(TAKE_PTR(object));
	}
	return object;
}

static json_t *json_by_tag(const struct layerfs_listing *listing,
			   const struct layerfs_snapshot_info *snapshot)
{
	json_t *object = json_object();

	for (size_t i = 0; i < snapshot->tag_count; i++) {
		const struct layerfs_tag_info *tag =
			layerfs_listing_tag(listing, snapshot->tags[i]);

		json_put(&object, tag->name,
			 json_pack("{so so}", "tagged", json_time(tag->tagged_us), "labels",
				   json_labels(tag->labels, tag->label_count)));
	}
	return object;
}

json_t *json_snapshot(const struct layerfs_listing *listing,
		      const struct layerfs_snapshot_info *snapshot)
{
	return json_pack("{so so sI sI sI sI so so so so}", "id", json_id(&snapshot->id), "tags",
			 json_tags(snapshot), "size", snapshot->size, "layer_count",
			 snapshot->layer_count, "own_bytes", snapshot->own_bytes, "shared_bytes",
			 snapshot->shared_bytes, "created", json_time(snapshot->created_us),
			 "parent", json_id(snapshot->parent), "labels",
			 json_labels(snapshot->labels, snapshot->label_count), "by_tag",
			 json_by_tag(listing, snapshot));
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
