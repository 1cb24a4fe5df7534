#include "fs/tree/lines.h"

#include <inttypes.h>

#include "layers/read/map_entry.h"

#define MARK_DISTANCE (8 * KIB)

static size_t next_map_line(const void *source, uint64_t *page, char line[MAX_LINE_BYTES])
{
	const struct stack *stack = source;
	char file[ID_HEX_DIGITS + 16] = "zero";
	struct map_entry entry;
	uint64_t offset;

	if (*page >= pages_in(stack->length))
		return 0;
	entry = longest_map_entry_at(stack, *page);
	offset = *page * PAGE_BYTES;
	*page += entry.count;

	if (entry.layer)
		snprintf(file, sizeof(file), "layers/%s/%s", id_hex(&entry.layer->id).text,
			 entry.view == LAYER_FLAT ? "flat" : "pages");
	return (size_t)snprintf(line, MAX_LINE_BYTES, "%" PRIu64 " %" PRIu64 " %s %" PRIu64 "\n",
				offset, MIN(*page * PAGE_BYTES, stack->length) - offset, file,
				entry.source * PAGE_BYTES);
}

static size_t next_extent_line(const void *source, uint64_t *number, char line[MAX_LINE_BYTES])
{
	const struct layer *layer = source;
	const struct extent *extent;
	char copied_from[24] = "";
	uint64_t offset;

	if (*number >= layer->index.extent_count)
		return 0;
	extent = &layer->extents[(*number)++];
	offset = extent->page * PAGE_BYTES;

	if (extent->kind == EXTENT_COPY)
		snprintf(copied_from, sizeof(copied_from), " %" PRIu64,
			 extent->source * PAGE_BYTES);
	return (size_t)snprintf(line, MAX_LINE_BYTES, "%" PRIu64 " %" PRIu64 " %s%s\n", offset,
				MIN(extent->count * PAGE_BYTES, layer->index.length - offset),
				extent_kind_name(extent->kind), copied_from);
}

static int measure(struct lines *lines, struct layerfs_error *err)
{
	char line[MAX_LINE_BYTES];
	uint64_t cursor = 0;
	size_t len;

	do {
		if (lines->size >= lines->marks.count * MARK_DISTANCE &&
		    array_push(&lines->marks, (struct line_mark){ lines->size, cursor }) < 0)
			return error_no_memory(err);
		len = lines->next(lines->source, &cursor, line);
		lines->size += len;
	} while (len);
	return 0;
}

int lines_of_map(const struct stack *stack, struct lines *lines, struct layerfs_error *err)
{
	*lines = (struct lines){ .next = next_map_line, .source = stack };
	return measure(lines, err);
}

int lines_of_extents(const struct layer *layer, struct lines *lines, struct layerfs_error *err)
{
	*lines = (struct lines){ .next = next_extent_line, .source = layer };
	return measure(lines, err);
}

void lines_free(struct lines *lines)
{
	free(lines->marks.items);
}

void lines_read(const struct lines *lines, char *buf, size_t len, uint64_t offset)
{
	/* Mark N is the first line that starts at or after N times the distance. */
	size_t mark = MIN(offset / MARK_DISTANCE, lines->marks.count - 1);
	struct line_mark at = lines->marks.items[mark - (lines->marks.items[mark].offset > offset)];

	while (at.offset < offset + len) {
		char line[MAX_LINE_BYTES];
		uint64_t end = at.offset + lines->next(lines->source, &at.cursor, line);
		uint64_t from = MAX(at.offset, offset), to = MIN(end, offset + len);

		if (from < to)
			memcpy(buf + (from - offset), line + (from - at.offset), to - from);
		at.offset = end;
	}
}
